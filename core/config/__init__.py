"""The one YAML file that drives the repository and the gateway."""
