"""Moving traffic between pools on evidence. Nothing here does any I/O."""
