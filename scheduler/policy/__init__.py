"""Where a request goes. Nothing here does I/O or reads a clock."""
