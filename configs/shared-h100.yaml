# Two small LLMs on one H100, in one Triton server. Clients can call its `ensemble` with no
# gateway. The build divides the GPU's spare memory between the two caches.
version: 1

models:
  small:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    engine: &fp8
      runtime: tensorrt-llm
      quantization: {recipe: per-channel}
    pools:
      shared: {replicas: 1}
  large:
    source: HuggingFaceTB/SmolLM2-360M-Instruct
    engine: *fp8
    pools:
      shared: {replicas: 1}

# The example texts were written and labelled by a model.
intents:
  grammar:
    model: small
    prompt: Correct the grammar of the user's text. Reply with the corrected text only.
    shots:
      - {user: She go to school every days., assistant: She goes to school every day.}
      - {user: I bought a apples., assistant: I bought an apple.}
      - {user: They was happy with this results., assistant: They were happy with these results.}
      - {user: We need an answers., assistant: We need an answer.}
    examples:
      - He don't like coffee.
      - I has a problems with it.
      - You is my best friends.
      - There is many reason for this.
      - My manager send me a email last week.
      - You has made a mistakes.
  chat:
    model: large
    examples:
      - What is the capital of Australia?
      - Why is the sky blue?
      - How do I boil an egg?
      - Tell me a joke.
      - Explain inflation in simple terms.
      - Recommend a good book for a long flight.
