"""Fitting a checkpoint to this machine: the device, the precision and the size of the cache."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from headrace.core.checkpoint import Architecture
from headrace.core.errors import SetupError
from headrace.runtime.engine.attention import cache_shape
from headrace.runtime.engine.engine import Engine
from headrace.runtime.engine.model import Model
from headrace.runtime.engine.weights import Weights

_CPU_CACHE_BYTES = 1 << 30
_GPU_CACHE_SHARE = 0.8  # of what the weights leave; the rest is for a step's own tensors
# A step is also the longest that a running stream waits for its next token.
_BATCH_TOKENS = {"cpu": 256, "cuda": 2048}


@dataclass(frozen=True, slots=True)
class EngineOptions:
    """The limits left as None are chosen to suit the device."""

    dtype: str | None = None
    context_tokens: int | None = None
    max_batch_size: int = 256
    max_batch_tokens: int | None = None
    kv_cache_tokens: int | None = None
    prefix_reuse: bool = True
    gpu_memory_share: float = 1.0


def load_engine(folder: Path, options: EngineOptions) -> Engine:
    architecture = Architecture.read(folder)
    model = Model(open_weights(folder, options.dtype), architecture)
    limits = (architecture.context_tokens, options.context_tokens, options.kv_cache_tokens)
    context_tokens = min(limit for limit in limits if limit)
    return Engine(
        model,
        context_tokens=context_tokens,
        cache_tokens=options.kv_cache_tokens or _cache_tokens(model, context_tokens, options),
        max_batch_size=options.max_batch_size,
        max_batch_tokens=options.max_batch_tokens or _BATCH_TOKENS[model.device.type],
        prefix_reuse=options.prefix_reuse,
    )


def open_weights(folder: Path, dtype: str | None = None) -> Weights:
    Architecture.read(folder).require_readable_weights()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return Weights(folder, device, getattr(torch, dtype) if dtype else _best_dtype(device))


def _best_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


def _cache_tokens(model: Model, context_tokens: int, options: EngineOptions) -> int:
    token_bytes = math.prod(cache_shape(model.architecture, 1)) * model.dtype.itemsize
    if model.device.type == "cpu":
        # Pages cost nothing until they are written, so a long context is safe to reserve.
        return max(context_tokens, _CPU_CACHE_BYTES // token_bytes)
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    ours = total_bytes * options.gpu_memory_share - torch.cuda.memory_reserved()
    tokens = max(0, int(min(ours, free_bytes) * _GPU_CACHE_SHARE / token_bytes))
    if tokens < context_tokens:
        raise SetupError(
            f"the GPU has room to cache {tokens} tokens, less than one context of "
            f"{context_tokens}; lower the model's context_tokens, or run fewer replicas"
        )
    return tokens
