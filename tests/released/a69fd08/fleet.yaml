version: 1
models:
  chat:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    slo: {ttft_ms: 200, tpot_ms: 25}
    probes: {interval_s: 60}
    pools:
      own:
        triton: ["gpu-1:8001", "gpu-2:8001,metrics=9002"]
        model_name: tensorrt_llm
        price: {usd_per_gpu_hour: 3, gpus: 2}
      next: {triton: ["gpu-3:8001"], allow_rollout: true}
      vendor:
        openai: {url: "https://vendor.example/v1", model: theirs, key_env: VENDOR_KEY}
        allow_rollout: true
        spill: {max_usd_per_hour: 20}
        price: {usd_per_million_input_tokens: 0.1, usd_per_million_output_tokens: 0.4}
embedders:
  embed: {source: Xenova/all-MiniLM-L6-v2, pools: {own: {triton: ["gpu-1:8001"]}}}
intents:
  grammar: {model: chat, prompt: Correct the grammar., priority: realtime, max_tokens: 64}
  talk: {model: chat}
classifier: {head: head.json, default_intent: talk}
gateway: {keys_file: keys.json, workers: 2, tenant_shares: {shop: 2}, log_requests: all}
control: {state: state}
