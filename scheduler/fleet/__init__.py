"""The replicas: what each holds, whether it is well, and its load."""
