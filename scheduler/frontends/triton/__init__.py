"""Triton's protocol, over gRPC and HTTP."""
