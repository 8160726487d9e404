"""How an engine is to be run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, slots=True)
class EngineOptions:
    """Those left as None are chosen to suit the device."""

    dtype: str | None = None
    """With float8, the weights are quantized as they load."""
    context_tokens: int | None = None
    max_batch_size: int = 256
    max_batch_tokens: int | None = None
    kv_cache_tokens: int | None = None
    prefix_reuse: bool = True
    speculation: bool = False
    gpu_memory_share: float = 1.0
    kernels: bool | None = None
    graphs: bool | None = None
    overlap: bool | None = None
    adapters: Mapping[str, Path] = field(default_factory=dict)
    """The folder of each, by its name."""
