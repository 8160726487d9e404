"""The decoder of Llama, Qwen2 (which adds biases) and Qwen3 (which normalizes each head)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from headrace.core.checkpoint import Architecture
from headrace.runtime.engine import rotary
from headrace.runtime.engine.attention import Batch
from headrace.runtime.engine.weights import Weights

Norm = Callable[[Tensor], Tensor]


def _norm(weights: Weights, module: str, architecture: Architecture) -> Norm:
    weight = weights.vector(f"{module}.weight")
    epsilon = architecture.norm_epsilon
    return partial(rms_norm, normalized_shape=list(weight.shape), weight=weight, eps=epsilon)


class Layer:
    def __init__(self, index: int, weights: Weights, architecture: Architecture) -> None:
        layer = f"model.layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        self._index = index
        self._head_size = architecture.head_size
        self._head_counts = [architecture.heads, architecture.kv_heads, architecture.kv_heads]
        self._attention_norm = _norm(weights, f"{layer}.input_layernorm", architecture)
        self._qkv = weights.linear(*(f"{attention}.{part}_proj" for part in "qkv"))
        self._head_norms = None
        if architecture.normalizes_heads:
            self._head_norms = [
                _norm(weights, f"{attention}.{part}_norm", architecture) for part in "qk"
            ]
        self._output = weights.linear(f"{attention}.o_proj")
        self._mlp_norm = _norm(weights, f"{layer}.post_attention_layernorm", architecture)
        self._gate_up = weights.linear(f"{mlp}.gate_proj", f"{mlp}.up_proj")
        self._down = weights.linear(f"{mlp}.down_proj")

    def __call__(self, hidden: Tensor, batch: Batch, rotate: rotary.Rotation) -> Tensor:
        hidden = hidden + self._attention(self._attention_norm(hidden), batch, rotate)
        gate, up = self._gate_up(self._mlp_norm(hidden)).chunk(2, dim=-1)
        return hidden + self._down(silu(gate).mul_(up))

    def _attention(self, hidden: Tensor, batch: Batch, rotate: rotary.Rotation) -> Tensor:
        heads = self._qkv(hidden).view(len(hidden), -1, self._head_size)
        queries, keys, values = heads.split_with_sizes(self._head_counts, dim=1)
        if self._head_norms:
            query_norm, key_norm = self._head_norms
            queries.copy_(query_norm(queries))
            keys.copy_(key_norm(keys))
        rotate(heads[:, : -values.shape[1]])
        return self._output(batch.attend(self._index, queries, keys, values))


class Model:
    def __init__(self, weights: Weights, architecture: Architecture) -> None:
        self.architecture = architecture
        self.device = weights.device
        self.dtype = weights.dtype
        self._embeddings = weights.stored("model.embed_tokens.weight")
        self._frequencies = rotary.frequencies(architecture).to(self.device)
        self._layers = [Layer(index, weights, architecture) for index in range(architecture.layers)]
        self._norm = _norm(weights, "model.norm", architecture)
        tied = architecture.tied_embeddings
        self._head = weights.linear("model.embed_tokens" if tied else "lm_head")

    @torch.inference_mode()
    def __call__(self, batch: Batch) -> Tensor:
        """Compute a batch, and give float32 logits for each chunk that samples."""
        hidden = self._embeddings[batch.tokens].to(self.dtype)
        rotate = rotary.Rotation(batch.positions, self._frequencies, self.dtype)
        for layer in self._layers:
            hidden = layer(hidden, batch, rotate)
        if not len(batch.sampled_rows):
            return hidden.new_empty((0, self.architecture.vocab_size), dtype=torch.float32)
        return self._head(self._norm(hidden[batch.sampled_rows])).float()
