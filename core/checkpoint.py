"""What a checkpoint's JSON files say about the model, read without any model library."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from headrace.core.decoder_settings import (
    ACTIVATIONS,
    Activation,
    DecoderSettings,
    stated_context_tokens,
    text_settings,
)
from headrace.core.errors import SetupError, UnknownModel
from headrace.core.families import ExpertNames, Family, architecture_name, family_of
from headrace.core.fp8 import Fp8Format, read_format
from headrace.core.names import ADAPTER_SETTINGS
from headrace.core.rope import FULL, ROPE_TYPES, SLIDING, Rope


def read_settings(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files. Most are optional, so a missing one is empty."""
    try:
        settings = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    if not isinstance(settings, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return settings


@dataclass(frozen=True, slots=True)
class Experts:
    names: ExpertNames
    count: int
    chosen: int
    """How many of them each token goes through."""
    size: int
    normalizes: bool
    """Whether the shares of a token's chosen experts are scaled to add up to 1."""
    layers: frozenset[int]


@dataclass(frozen=True, slots=True)
class Architecture:
    """A decoder that the built-in engine can run, and so the builders can quantize and score."""

    family: Family = field(repr=False)
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context_tokens: int
    norm_epsilon: float
    activation: Activation
    attention_bias: bool
    mlp_bias: bool
    ropes: tuple[Rope, ...]
    windows: tuple[int | None, ...]
    """For each layer, how many tokens one attends to, counting itself. None is all."""
    experts: Experts | None
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_divisor: float
    logit_cap: float | None
    tied_embeddings: bool
    """A head in the checkpoint counts even so."""
    fp8: Fp8Format | None

    @classmethod
    def read(cls, folder: Path, source: str | None = None) -> Self:
        """Read config.json, or refuse a model that the engine would compute wrongly."""
        source = source or str(folder)
        whole = read_model_settings(folder, source)
        if (family := family_of(whole)) is None:
            raise _unknown_architecture(source, architecture_name(whole))
        try:
            model = cls._from_settings(whole, family, source)
        except ValueError as error:
            raise SetupError(f"config.json of {source}: {error}") from None
        return replace(model, fp8=read_fp8(folder, source))

    @classmethod
    def find(cls, folder: Path, source: str | None = None) -> Self | None:
        """None for a model that only TensorRT-LLM may know."""
        try:
            return cls.read(folder, source)
        except UnknownModel:
            return None

    @property
    def short_tokens(self) -> int | None:
        return self.ropes[0].short_tokens

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def mlp_block(self, layer: int) -> str:
        kind = self.experts.names.block if self.experts and self.has_experts(layer) else "mlp"
        return f"model.layers.{layer}.{kind}"

    @property
    def blocks(self) -> dict[str, tuple[str, ...]]:
        """Each layer's two halves by name, and the projections in each that can be FP8.

        Runtimes quantize a block whole or not at all. A mixture's router is never quantized.
        """
        attention = (*self.family.qkv, "o_proj")
        dense = mixture = (*self.family.gate_up, "down_proj")
        if experts := self.experts:
            parts = (*experts.names.gate_up, experts.names.down)
            mixture = tuple(experts.names.of_all(parts, experts.count))
        blocks = {}
        for layer in range(self.layers):
            blocks[f"model.layers.{layer}.self_attn"] = attention
            blocks[self.mlp_block(layer)] = mixture if self.has_experts(layer) else dense
        return blocks

    def kept_projections(self) -> dict[str, list[bool]]:
        """For each block by name, which of its projections are not FP8."""
        return {
            block: [self.fp8 is None or self.fp8.keeps(f"{block}.{name}") for name in names]
            for block, names in self.blocks.items()
        }

    def block_parameters(self, block: str) -> int:
        *_, layer, kind = block.split(".")
        if kind == "self_attn":
            return 2 * self.hidden_size * self.head_size * (self.heads + self.kv_heads)
        if self.experts and self.has_experts(int(layer)):
            return self.experts.count * self.hidden_size * (3 * self.experts.size + 1)
        return 3 * self.hidden_size * self.mlp_size

    def require_readable_weights(self) -> None:
        if self.fp8 and self.fp8.scaling == "per-block":
            raise SetupError("only the runtime tensorrt-llm-api takes FP8 with scales per block")

    @classmethod
    def _from_settings(cls, whole: dict[str, Any], family: Family, source: str) -> Self:
        text = text_settings(whole)
        given = DecoderSettings.read(text, family)
        if feature := _unknown_setting(text, given):
            raise _unknown(source, feature)
        types = given.attention_types
        ropes = {each: Rope.read(text, each) for each in set(types)}
        for rope in ropes.values():
            if feature := _unknown_rope(rope, family, len(set(ropes.values()))):
                raise _unknown(source, feature)
            rope.check_head_size(given.head_size)

        context_tokens = stated_context_tokens(whole) or given.max_position_embeddings
        window = given.sliding_window
        if window and window >= context_tokens:
            window = None
        embedding_scale = given.hidden_size**0.5 if family.scales_embeddings else 1.0
        return cls(
            family=family,
            vocab_size=given.vocab_size,
            hidden_size=given.hidden_size,
            mlp_size=given.intermediate_size,
            layers=given.num_hidden_layers,
            heads=given.num_attention_heads,
            kv_heads=given.kv_heads,
            head_size=given.head_size,
            context_tokens=context_tokens,
            norm_epsilon=given.rms_norm_eps,
            activation=ACTIVATIONS[given.activation],
            attention_bias=bool(given.attention_bias),
            mlp_bias=bool(given.mlp_bias),
            ropes=tuple(ropes[each] for each in types),
            windows=tuple(window if each == SLIDING else None for each in types),
            experts=_experts(family, given),
            attention_scale=given.attention_scale,
            embedding_scale=embedding_scale * given.embedding_multiplier,
            residual_scale=given.residual_multiplier,
            logit_divisor=given.logits_scaling,
            logit_cap=given.final_logit_softcapping,
            tied_embeddings=bool(given.tie_word_embeddings),
            fp8=None,
        )


def read_model_settings(folder: Path, source: str) -> dict[str, Any]:
    """config.json, unless transformers would load other weights here than any runtime does."""
    if (folder / ADAPTER_SETTINGS).exists():
        raise SetupError(
            f"{source} has an adapter ({ADAPTER_SETTINGS}), which would be left out; give the "
            "base model alone as `source` and this under `adapters`, or merge the two with PEFT"
        )
    settings = read_settings(folder / "config.json")
    if settings.get("transformers_weights"):
        raise SetupError(
            f"config.json of {source} names its weights in transformers_weights; save the model "
            "again without that, as model.safetensors"
        )
    return settings


def read_fp8(folder: Path, source: str) -> Fp8Format | None:
    settings = read_settings(folder / "config.json")
    modelopt = read_settings(folder / "hf_quant_config.json")
    try:
        return read_format(settings, modelopt, source)
    except (AttributeError, TypeError):
        raise SetupError(f"the quantization_config of {source} is malformed") from None


def _experts(family: Family, given: DecoderSettings) -> Experts | None:
    if family.experts is None or not given.expert_layers:
        return None
    return Experts(
        family.experts,
        given.expert_count,
        given.num_experts_per_tok,
        given.moe_intermediate_size or given.intermediate_size,
        bool(given.norm_topk_prob),
        given.expert_layers,
    )


def _unknown_setting(text: dict[str, Any], given: DecoderSettings) -> str | None:
    if given.activation not in ACTIVATIONS:
        return f"the activation {given.activation}"
    if others := set(given.attention_types) - {FULL, SLIDING}:
        return f"layers of the type {min(others)}"
    if given.use_bidirectional_attention:
        return "use_bidirectional_attention"
    if text.get("is_causal") is False:
        return "is_causal set to false"
    if given.attn_logit_softcapping:  # vLLM applies it, and transformers does not
        return "attn_logit_softcapping"
    return "per_layer_config" if text.get("per_layer_config") else None


def _unknown_rope(rope: Rope, family: Family, kinds: int) -> str | None:
    if rope.rope_type not in ROPE_TYPES:
        return f"{rope.rope_type} RoPE scaling"
    if rope.rope_type == "longrope" and kinds > 1:
        return "longrope RoPE scaling in only some layers"
    if rope.partial_rotary_factor != 1 and "partial_rotary_factor" not in family.defaults:
        return "partial_rotary_factor"
    return None


def _unknown_architecture(source: str, name: str) -> UnknownModel:
    feature = f"the architecture {name}"
    if name.lower().endswith(("bertmodel", "bertamodel", "maskedlm", "sequenceclassification")):
        advice = "an encoder goes under `embedders` or `rerankers`"
        return UnknownModel(f"{source} has {feature}, which writes no text; {advice}", feature)
    return _unknown(source, feature)


def _unknown(source: str, feature: str) -> UnknownModel:
    return UnknownModel(
        f"{source} has {feature}, which the built-in engine, the quantizer and the quality gate "
        "do not compute. Serve it as it is, with engine.runtime: tensorrt-llm-api and no "
        "engine.quantization, or from an `openai` or a `triton` pool",
        feature,
    )
