"""Stand-ins and helpers that tests share. None of it needs torch, except `tiny_models`."""
