"""Speaking to Triton servers."""
