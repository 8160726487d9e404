# For the Helm chart: one model on H100s, which turns to H200s when the cluster has no more of those.
version: 1

models:
  chat:
    source: meta-llama/Llama-3.1-8B-Instruct
    context_tokens: 8192
    slo: {ttft_ms: 200, tpot_ms: 25}
    engine:
      runtime: tensorrt-llm
      quantization: {recipe: per-channel}
    pools:
      h100:
        kubernetes: {node_selector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}}
        autoscale: {concurrency: 70, min: 2, max: 32, spare: 1}
        price: {usd_per_gpu_hour: 3}
      h200:
        kubernetes: {node_selector: {nvidia.com/gpu.product: NVIDIA-H200}}
        gpu_memory_gb: 141
        autoscale: {concurrency: 90, max: 16}
        price: {usd_per_gpu_hour: 4}
