"""The built-in LLM engine. It knows PyTorch and token ids, and nothing of Triton."""
