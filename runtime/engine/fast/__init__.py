"""The path for GPUs: fused kernels, replayed from CUDA graphs. It needs OpenAI's Triton."""
