# The config of compose.yaml, whose `triton` service serves the one pool.
version: 1

models:
  llm:
    source: HuggingFaceTB/SmolLM2-360M-Instruct
    engine:
      runtime: tensorrt-llm
      quantization: {recipe: per-channel}
    pools:
      gpu: {build: true, triton: ["triton:8001"]}

intents:
  chat: {model: llm}
