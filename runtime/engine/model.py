"""The decoder of Llama, Qwen2 (which adds biases) and Qwen3 (which normalizes each head)."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from headrace.core.checkpoint import Architecture
from headrace.runtime.engine import rotary
from headrace.runtime.engine.attention import Batch
from headrace.runtime.engine.fp8 import to_fp8
from headrace.runtime.engine.weights import Weights

Norm = Callable[[Tensor], Tensor]


class Context(Protocol):
    """What a token may look back at: the paged cache, or the rest of a text being scored."""

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor: ...


def _norm(weights: Weights, module: str, architecture: Architecture) -> Norm:
    weight = weights.vector(f"{module}.weight")
    epsilon = architecture.norm_epsilon
    return partial(rms_norm, normalized_shape=list(weight.shape), weight=weight, eps=epsilon)


class Attention:
    def __init__(self, index: int, weights: Weights, architecture: Architecture) -> None:
        block = f"model.layers.{index}.self_attn"
        self._index = index
        self._head_size = architecture.head_size
        self._head_counts = [architecture.heads, architecture.kv_heads, architecture.kv_heads]
        self._norm = _norm(weights, f"model.layers.{index}.input_layernorm", architecture)
        self._qkv = weights.linear(*(f"{block}.{part}_proj" for part in "qkv"))
        self._output = weights.linear(f"{block}.o_proj")
        self._head_norms = []
        if architecture.normalizes_heads:
            self._head_norms = [_norm(weights, f"{block}.{p}_norm", architecture) for p in "qk"]
        fp8 = architecture.fp8
        self._cache_scales = weights.cache_scales(block) if fp8 and fp8.kv_cache else []

    def __call__(self, hidden: Tensor, context: Context, rotate: rotary.Rotation) -> Tensor:
        heads = self._qkv(self._norm(hidden)).view(len(hidden), -1, self._head_size)
        queries, keys, values = heads.split_with_sizes(self._head_counts, dim=1)
        for part, norm in zip((queries, keys), self._head_norms, strict=False):
            part.copy_(norm(part))
        rotate(heads[:, : -values.shape[1]])
        for part, scale in zip((keys, values), self._cache_scales, strict=False):
            part.copy_(to_fp8(part, scale).float() * scale)
        return hidden + self._output(context.attend(self._index, queries, keys, values))


class Mlp:
    def __init__(self, index: int, weights: Weights, architecture: Architecture) -> None:
        layer = f"model.layers.{index}"
        self._norm = _norm(weights, f"{layer}.post_attention_layernorm", architecture)
        self._gate_up = weights.linear(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj")
        self._down = weights.linear(f"{layer}.mlp.down_proj")

    def __call__(self, hidden: Tensor, context: Context, rotate: rotary.Rotation) -> Tensor:
        gate, up = self._gate_up(self._norm(hidden)).chunk(2, dim=-1)
        return hidden + self._down(silu(gate).mul_(up))


def load_block(position: int, weights: Weights, architecture: Architecture) -> Attention | Mlp:
    """Blocks are counted as `block_names` lists them: two to a layer."""
    return (Attention, Mlp)[position % 2](position // 2, weights, architecture)


class Head:
    def __init__(self, weights: Weights, architecture: Architecture) -> None:
        self._norm = _norm(weights, "model.norm", architecture)
        tied = architecture.tied_embeddings
        self._product = weights.linear("model.embed_tokens" if tied else "lm_head")

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._product(self._norm(hidden)).float()


class Model:
    def __init__(self, weights: Weights, architecture: Architecture) -> None:
        self.architecture = architecture
        self.device = weights.device
        self.dtype = weights.dtype
        self._embeddings = weights.stored("model.embed_tokens.weight")
        self._frequencies = rotary.frequencies(architecture).to(self.device)
        positions = range(2 * architecture.layers)
        self._blocks = [load_block(position, weights, architecture) for position in positions]
        self._head = Head(weights, architecture)

    @torch.inference_mode()
    def __call__(self, batch: Batch) -> Tensor:
        """Compute a batch, and give float32 logits for each chunk that samples."""
        hidden = self._embeddings[batch.tokens].to(self.dtype)
        rotate = rotary.Rotation(batch.positions, self._frequencies, self.dtype)
        for block in self._blocks:
            hidden = block(hidden, batch, rotate)
        if not len(batch.sampled_rows):
            return hidden.new_empty((0, self.architecture.vocab_size), dtype=torch.float32)
        return self._head(hidden[batch.sampled_rows])
