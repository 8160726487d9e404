"""Putting a gateway together: its ports, its processes and its reloads."""
