"""Triton Python models: each adapts a part of the runtime to tensors."""
