# Grammar correction as people type: one model of about 1B parameters, short texts in and out.
# Each replica is one H100. Build it in the server image with `headrace build -c FILE`.
version: 1

models:
  corrector:
    source: meta-llama/Llama-3.2-1B-Instruct
    context_tokens: 1024
    slo: {total_ms: 1000}
    engine:
      runtime: tensorrt-llm
      quantization: {recipe: per-channel}
      max_batch_size: 1024
    pools:
      grammar: {replicas: 1}

intents:
  grammar:
    model: corrector
    prompt: Correct the grammar of the user's text. Reply with the corrected text only.
    shots:
      - {user: She go to school every days., assistant: She goes to school every day.}
      - {user: We need an answers., assistant: We need an answer.}
