"""Making what replicas serve."""
