"""Running Triton replicas on this machine."""
