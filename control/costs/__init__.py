"""What serving has cost."""
