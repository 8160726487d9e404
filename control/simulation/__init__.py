"""Models of replicas and gateways, for trying policies and sizes without GPUs."""
