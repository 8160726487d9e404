"""Speaking to replicas."""
