"""Speaking to clients."""
