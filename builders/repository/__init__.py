"""Writing and checking Triton model repositories."""
