"""The keys of config.json that change what a decoder computes, and what they mean together."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

from headrace.core.checked_keys import (
    Count,
    Indices,
    Name,
    Names,
    Number,
    Positive,
    Size,
    Switch,
    checked,
)
from headrace.core.families import Family, family_of
from headrace.core.rope import FULL, SLIDING, Rope

Activation = Literal["silu", "gelu_tanh"]

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def text_settings(whole: Mapping[str, Any]) -> dict[str, Any]:
    """Of a model that also sees or hears, the part about text. A known family's has defaults."""
    nested, family = whole.get("text_config"), family_of(whole)
    defaults = dict(family.defaults) if family else {}
    if not isinstance(nested, dict):
        return defaults | dict(whole)
    return defaults | nested if family else dict(whole) | nested


def stated_context_tokens(whole: Mapping[str, Any]) -> int | None:
    """How long a sequence config.json allows. Scaling stretches that, as it does in vLLM."""
    settings = text_settings(whole)
    if type(stated := settings.get("max_position_embeddings")) is not int:
        return None
    with suppress(ValueError):  # whatever runs the model says what is wrong
        rope = Rope.read({"rope_theta": 10_000.0} | settings)
        if rope.rope_type == "yarn" and rope.factor and rope.factor > 1:
            return round(rope.original_max_position_embeddings * rope.factor)
        # Gemma states the length that scaling gives, and others the length before it.
        if rope.rope_type == "linear" and "rope_local_base_freq" not in settings:
            return round(stated * max(1, rope.factor or 1))
    return stated


@dataclass(frozen=True, slots=True)
class DecoderSettings:
    """A key that a family does not read keeps the value here, with which it does nothing."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Size
    num_key_value_heads: Size | None
    head_dim: Size | None
    max_position_embeddings: Size
    rms_norm_eps: Number
    tie_word_embeddings: Switch | None
    hidden_act: Name | None = None
    hidden_activation: Name | None = None
    attention_bias: Switch | None = False
    mlp_bias: Switch | None = False

    sliding_window: Size | None = None
    use_sliding_window: Switch | None = True
    max_window_layers: Count = 0
    sliding_window_pattern: Size | None = None
    layer_types: Names | None = None

    query_pre_attn_scalar: Positive | None = None
    attention_multiplier: Positive | None = None
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: Number | None = None
    use_bidirectional_attention: Switch | None = False

    num_experts: Count = 0
    num_local_experts: Count | None = None
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Size | None = None
    norm_topk_prob: Switch | None = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: Indices | None = None

    @classmethod
    def read(cls, settings: Mapping[str, Any], family: Family) -> Self:
        """`settings` has the family's defaults filled in."""
        given = {key: settings[key] for key in family.defaults}
        if not given.get("use_sliding_window", True):
            given |= {"sliding_window": None, "max_window_layers": 0}
        return checked(cls, given)

    def __post_init__(self) -> None:
        if not self.num_hidden_layers:
            raise ValueError("num_hidden_layers must be above 0")
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if len(self.attention_types) < self.num_hidden_layers:
            raise ValueError("layer_types must have an entry for each of num_hidden_layers")
        if 0 < self.expert_count < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok is above the number of experts")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def activation(self) -> str:
        return str(self.hidden_activation or self.hidden_act)

    @property
    def attention_scale(self) -> float:
        usual: float = max(1, self.query_pre_attn_scalar or self.head_size) ** -0.5
        return self.attention_multiplier or usual

    @property
    def attention_types(self) -> list[str]:
        layers = range(self.num_hidden_layers)
        if self.layer_types is not None:
            return list(self.layer_types[: len(layers)])
        if pattern := self.sliding_window_pattern:
            return [SLIDING if (index + 1) % pattern else FULL for index in layers]
        first = self.max_window_layers if self.sliding_window else len(layers)
        return [SLIDING if index >= first else FULL for index in layers]

    @property
    def expert_count(self) -> int:
        return self.num_experts if self.num_local_experts is None else self.num_local_experts

    @property
    def expert_layers(self) -> frozenset[int]:
        step = self.decoder_sparse_step
        sparse = range(step - 1, self.num_hidden_layers, step) if self.expert_count else ()
        return frozenset(sparse) - set(self.mlp_only_layers or ())
