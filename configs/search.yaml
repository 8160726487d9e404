# AI search: three sizes of Llama, each with a repository of its own, and one more repository for
# the encoders. Every server runs `headrace repository launch --pool POOL`, and
# the gateway routes across them. The host names are examples.
version: 1

models:
  llama-8b:
    source: meta-llama/Llama-3.1-8B-Instruct
    context_tokens: 16384
    slo: {ttft_ms: 200, tpot_ms: 25}
    engine:
      runtime: tensorrt-llm
      quantization: {recipe: per-channel}
    pools:
      small: {build: true, triton: ["small-0:8001", "small-1:8001"]}

  llama-70b:
    source: meta-llama/Llama-3.1-70B-Instruct
    context_tokens: 32768
    slo: {ttft_ms: 500, tpot_ms: 50}
    engine:
      runtime: tensorrt-llm
      quantization: {recipe: per-channel}
      tensor_parallel: 4
    pools:
      medium: {build: true, triton: ["medium-0:8001"]}

  llama-405b:
    # FP8 already: in 16 bits it would not fit eight H100s, even to be quantized.
    source: nvidia/Llama-3.1-405B-Instruct-FP8
    context_tokens: 32768
    slo: {ttft_ms: 1500, tpot_ms: 80}
    engine:
      runtime: tensorrt-llm-api
      tensor_parallel: 8
      max_batch_size: 128
    pools:
      large: {build: true, triton: ["large-0:8001"]}

embedders:
  embed:
    source: Xenova/all-MiniLM-L6-v2
    pools:
      encoders: {build: true, triton: ["encoders-0:8001", "encoders-1:8001"]}

rerankers:
  rerank:
    source: cross-encoder/ms-marco-MiniLM-L6-v2
    pools:
      encoders: {build: true, triton: ["encoders-0:8001", "encoders-1:8001"]}

classifier:
  pool: encoders
  default_intent: answer

# The example texts were written and labelled by a model, and are too few for real traffic.
# Train on your own with `headrace classifier train`.
intents:
  related_questions:
    model: llama-8b
    prompt: List three questions related to the user's topic.
    max_tokens: 96
    examples:
      - Suggest related questions about solar power.
      - What else could I ask about the Silk Road?
      - Follow-up questions on vitamin D
      - What do people also ask about renting?
  answer:
    model: llama-70b
    prompt: Answer the question briefly, from the sources given.
    max_tokens: 512
    examples:
      - When was the Panama Canal opened?
      - How tall is Mount Kenya?
      - What causes hiccups?
      - Who won the last World Cup?
  research:
    model: llama-405b
    prompt: Write a thorough, well-organized answer, and say where the sources disagree.
    max_tokens: 2048
    examples:
      - Compare the evidence for and against a four-day working week.
      - Write a detailed report on the future of battery recycling.
      - Analyse in depth why the Bronze Age ended.
      - Give me a literature review of sleep and memory.
