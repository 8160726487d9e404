"""Workloads, load tests, and their results."""
