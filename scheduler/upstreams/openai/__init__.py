"""Speaking to OpenAI-compatible servers."""
