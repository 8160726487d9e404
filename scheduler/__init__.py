"""The gateway: front ends, one dispatch path, and the replicas behind it."""
