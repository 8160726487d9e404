"""Measuring a model against its original, and the gate that a build must pass."""
