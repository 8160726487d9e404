"""Moving bytes, with no knowledge of models or requests."""
