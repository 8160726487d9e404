"""The decoder of Llama, Qwen2 (which adds biases) and Qwen3 (which normalizes each head)."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.nn.functional import rms_norm, silu

from headrace.core.checkpoint import Architecture
from headrace.runtime.engine import rotary
from headrace.runtime.engine.fp8 import to_fp8
from headrace.runtime.engine.linear import Linear
from headrace.runtime.engine.weights import Weights


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    epsilon: float

    def __call__(self, rows: Tensor) -> Tensor:
        return rms_norm(rows, [len(self.weight)], self.weight, self.epsilon)


class Context(Protocol):
    """One step's operations, and what its tokens may look back at."""

    def product(self, linear: Linear, rows: Tensor) -> Tensor: ...

    def normed_product(self, linear: Linear, rows: Tensor, norm: Norm) -> Tensor: ...

    def gated_product(self, linear: Linear, rows: Tensor) -> Tensor: ...

    def rotate(self, heads: Tensor) -> None:
        """In place, unless `attend` will do it."""

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Each is [tokens, heads, head size]."""


class PlainContext:
    """A subclass adds `attend`."""

    rotation: rotary.Rotation

    def product(self, linear: Linear, rows: Tensor) -> Tensor:
        return linear(rows)

    def normed_product(self, linear: Linear, rows: Tensor, norm: Norm) -> Tensor:
        return linear(norm(rows))

    def gated_product(self, linear: Linear, rows: Tensor) -> Tensor:
        gate, up = rows.chunk(2, dim=-1)
        return linear(silu(gate).mul_(up))

    def rotate(self, heads: Tensor) -> None:
        self.rotation(heads)


def _norm(weights: Weights, module: str, architecture: Architecture) -> Norm:
    return Norm(weights.vector(f"{module}.weight"), architecture.norm_epsilon)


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

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        heads = context.normed_product(self._qkv, hidden, self._norm)
        heads = heads.view(len(hidden), -1, self._head_size)
        queries, keys, values = heads.split_with_sizes(self._head_counts, dim=1)
        for part, norm in zip((queries, keys), self._head_norms, strict=False):
            part.copy_(norm(part))
        context.rotate(heads[:, : -values.shape[1]])
        for part, scale in zip((keys, values), self._cache_scales, strict=False):
            part.copy_(to_fp8(part, scale).float() * scale)
        attended = context.attend(self._index, queries, keys, values)
        return hidden + context.product(self._output, attended)


class Mlp:
    def __init__(self, index: int, weights: Weights, architecture: Architecture) -> None:
        layer = f"model.layers.{index}"
        self._norm = _norm(weights, f"{layer}.post_attention_layernorm", architecture)
        self._gate_up = weights.linear(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj")
        self._down = weights.linear(f"{layer}.mlp.down_proj")

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        gate_and_up = context.normed_product(self._gate_up, hidden, self._norm)
        return hidden + context.gated_product(self._down, gate_and_up)


def load_block(position: int, weights: Weights, architecture: Architecture) -> Attention | Mlp:
    """Blocks are counted as `block_names` lists them: two to a layer."""
    return (Attention, Mlp)[position % 2](position // 2, weights, architecture)


class Head:
    def __init__(self, weights: Weights, architecture: Architecture) -> None:
        self.norm = _norm(weights, "model.norm", architecture)
        tied = architecture.tied_embeddings
        self._product = weights.linear("model.embed_tokens" if tied else "lm_head")

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._product(self.norm(hidden))


class Model:
    def __init__(self, weights: Weights, architecture: Architecture) -> None:
        self.architecture = architecture
        self.device = weights.device
        self.dtype = weights.dtype
        self._embeddings = weights.stored("model.embed_tokens.weight")
        self.frequencies = rotary.frequencies(architecture).to(self.device)
        positions = range(2 * architecture.layers)
        self._blocks = [load_block(position, weights, architecture) for position in positions]
        self.head = Head(weights, architecture)

    def __call__(self, tokens: Tensor, context: Context) -> Tensor:
        """Each token's last state, from which `head` makes its logits."""
        hidden = self._embeddings.index_select(0, tokens).to(self.dtype)
        for block in self._blocks:
            hidden = block(hidden, context)
        return hidden
