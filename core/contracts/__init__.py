"""The tensors that clients send (text) and that engines take (tokens)."""
