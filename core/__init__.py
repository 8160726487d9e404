"""What the gateway and the models inside Triton share."""
