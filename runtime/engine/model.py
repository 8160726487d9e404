"""The decoder. Every family is these few blocks, put together as its `Architecture` says."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import gelu, rms_norm, silu

from headrace.core.checkpoint import Architecture
from headrace.core.decoder_settings import Activation
from headrace.core.errors import SetupError
from headrace.runtime.engine import rotary
from headrace.runtime.engine.experts import ExpertWeights
from headrace.runtime.engine.fp8 import FP8, to_fp8
from headrace.runtime.engine.linear import Linear
from headrace.runtime.engine.weights import Weights


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    epsilon: float

    def __call__(self, rows: Tensor) -> Tensor:
        if rows.dtype != self.weight.dtype:
            return self(rows.to(self.weight.dtype)).to(rows.dtype)
        return rms_norm(rows, [len(self.weight)], self.weight, self.epsilon)


class Context(Protocol):
    """One step's operations, and what its tokens may look back at."""

    def normed(self, rows: Tensor, norm: Norm) -> Tensor: ...

    def product(self, linear: Linear, rows: Tensor) -> Tensor: ...

    def normed_product(self, linear: Linear, rows: Tensor, norm: Norm) -> Tensor: ...

    def gated_product(
        self, linear: Linear, rows: Tensor, activation: Activation = "silu"
    ) -> Tensor: ...

    def mix(self, experts: ExpertWeights, rows: Tensor, activation: Activation) -> Tensor: ...

    def rotate(self, layer: int, heads: Tensor) -> None:
        """In place, unless `attend` will do it."""

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Each is [tokens, heads, head size]."""


class PlainContext:
    """A subclass adds `attend`."""

    rotations: list[rotary.Rotation]

    def normed(self, rows: Tensor, norm: Norm) -> Tensor:
        return norm(rows)

    def product(self, linear: Linear, rows: Tensor) -> Tensor:
        return linear(rows)

    def normed_product(self, linear: Linear, rows: Tensor, norm: Norm) -> Tensor:
        return linear(norm(rows))

    def gated_product(
        self, linear: Linear, rows: Tensor, activation: Activation = "silu"
    ) -> Tensor:
        return linear(_gated(activation, rows))

    def mix(self, experts: ExpertWeights, rows: Tensor, activation: Activation) -> Tensor:
        return experts.mix(rows, partial(_gated, activation))

    def rotate(self, layer: int, heads: Tensor) -> None:
        self.rotations[layer](heads)


def _gated(activation: Activation, rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, dim=-1)
    return (silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")).mul_(up)


def _norm(weights: Weights, module: str, architecture: Architecture) -> Norm:
    weight = weights.vector(f"{module}.weight")
    if offset := architecture.family.norm_offset:  # the sum would lose digits in 16 bits
        weight = weights.stored(f"{module}.weight").float() + offset
    return Norm(weight, architecture.norm_epsilon)


class Block:
    """Half of a layer. It normalizes the states, computes from them, and adds that to them."""

    def __init__(
        self, index: int, norms: tuple[str, ...], weights: Weights, architecture: Architecture
    ) -> None:
        found = [_norm(weights, f"model.layers.{index}.{each}", architecture) for each in norms]
        self._norm, *self._output_norms = found
        self._residual_scale = architecture.residual_scale
        self._activation = architecture.activation

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        change = self._change(hidden, context)
        for norm in self._output_norms:
            change = context.normed(change, norm)
        return hidden.add(change, alpha=self._residual_scale)

    def _change(self, hidden: Tensor, context: Context) -> Tensor:
        raise NotImplementedError


class Attention(Block):
    def __init__(self, index: int, weights: Weights, architecture: Architecture) -> None:
        block, family = f"model.layers.{index}.self_attn", architecture.family
        super().__init__(index, family.attention_norms, weights, architecture)
        self._index = index
        self._head_size = architecture.head_size
        self._head_counts = [architecture.heads, architecture.kv_heads, architecture.kv_heads]
        self._qkv = weights.linear(*(f"{block}.{part}" for part in family.qkv))
        self._output = weights.linear(f"{block}.o_proj")
        self._head_norms = []
        if family.normalizes_heads:
            self._head_norms = [_norm(weights, f"{block}.{p}_norm", architecture) for p in "qk"]
        fp8 = architecture.fp8
        self._cache_scales = weights.cache_scales(block) if fp8 and fp8.kv_cache else []

    def _change(self, hidden: Tensor, context: Context) -> Tensor:
        heads = context.normed_product(self._qkv, hidden, self._norm)
        heads = heads.view(len(hidden), -1, self._head_size)
        queries, keys, values = heads.split_with_sizes(self._head_counts, dim=1)
        for part, norm in zip((queries, keys), self._head_norms, strict=False):
            part.copy_(norm(part))
        context.rotate(self._index, heads[:, : -values.shape[1]])
        for part, scale in zip((keys, values), self._cache_scales, strict=False):
            part.copy_(to_fp8(part, scale).float() * scale)
        attended = context.attend(self._index, queries, keys, values)
        return context.product(self._output, attended)


class Mlp(Block):
    def __init__(self, index: int, weights: Weights, architecture: Architecture) -> None:
        block, family = architecture.mlp_block(index), architecture.family
        super().__init__(index, family.mlp_norms, weights, architecture)
        self._gate_up = weights.linear(*(f"{block}.{part}" for part in family.gate_up))
        self._down = weights.linear(f"{block}.down_proj")

    def _change(self, hidden: Tensor, context: Context) -> Tensor:
        gate_and_up = context.normed_product(self._gate_up, hidden, self._norm)
        return context.gated_product(self._down, gate_and_up, self._activation)


class Mixture(Block):
    def __init__(self, index: int, weights: Weights, architecture: Architecture) -> None:
        super().__init__(index, architecture.family.mlp_norms, weights, architecture)
        block, experts = architecture.mlp_block(index), architecture.experts
        assert experts
        names = experts.names
        self._experts = ExpertWeights(
            weights.vector(f"{block}.{names.router}.weight"),
            weights.expert_linear(experts.count, *(f"{block}.{part}" for part in names.gate_up)),
            weights.expert_linear(experts.count, f"{block}.{names.down}"),
            experts.chosen,
            experts.normalizes,
        )

    def _change(self, hidden: Tensor, context: Context) -> Tensor:
        return context.mix(self._experts, context.normed(hidden, self._norm), self._activation)


def load_block(position: int, weights: Weights, architecture: Architecture) -> Block:
    """Blocks are counted as `Architecture.blocks` lists them: two to a layer."""
    layer, is_mlp = divmod(position, 2)
    if not is_mlp:
        return Attention(layer, weights, architecture)
    return (Mixture if architecture.has_experts(layer) else Mlp)(layer, weights, architecture)


class Embeddings:
    def __init__(self, weights: Weights, architecture: Architecture) -> None:
        self._table = weights.stored(f"{weights.embeddings_module}.weight")
        if self._table.dtype == FP8:
            raise SetupError(f"{weights.embeddings_module}.weight is FP8; keep it in 16 bits")
        self._dtype = weights.dtype
        self._scale = architecture.embedding_scale
        if architecture.family.scales_embeddings:  # Gemma rounds the factor itself
            self._scale = float(torch.tensor(self._scale).to(weights.dtype))

    def __call__(self, tokens: Tensor) -> Tensor:
        rows = self._table.index_select(0, tokens).to(self._dtype)
        return rows if self._scale == 1 else rows.mul_(self._scale)


class Head:
    def __init__(self, weights: Weights, architecture: Architecture) -> None:
        self.norm = _norm(weights, "model.norm", architecture)
        self._product = weights.linear(weights.head_module)
        self._divisor = architecture.logit_divisor
        self._cap = architecture.logit_cap

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = self._product(self.norm(hidden))
        if self._divisor != 1:
            logits.div_(self._divisor)
        return logits.div_(self._cap).tanh_().mul_(self._cap) if self._cap else logits


class Model:
    def __init__(self, weights: Weights, architecture: Architecture) -> None:
        weights.check(architecture)
        self.architecture = architecture
        self.device = weights.device
        self.dtype = weights.dtype
        self._embeddings = Embeddings(weights, architecture)
        self.frequencies = rotary.frequencies(architecture).to(self.device)
        positions = range(2 * architecture.layers)
        self._blocks = [load_block(position, weights, architecture) for position in positions]
        self.head = Head(weights, architecture)

    def __call__(self, tokens: Tensor, context: Context) -> Tensor:
        """Each token's last state, from which `head` makes its logits."""
        hidden = self._embeddings(tokens)
        for block in self._blocks:
            hidden = block(hidden, context)
        return hidden
