version: 1
models:
  tiny:
    source: /srv/released/tiny
    engine: {max_batch_size: 4, kv_cache_tokens: 1024}
intents:
  echo: {model: tiny, prompt: say it again, max_tokens: 4}
