"""What TensorRT-LLM takes and gives. docs/tensorrt-llm.md says what was checked, and where."""
