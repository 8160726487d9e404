"""How `trtllm-build` must be told of each family, and what its classes cannot compute."""

import math
from collections.abc import Iterator
from typing import Any

from headrace.core import families
from headrace.core.checkpoint import Architecture
from headrace.core.rope import Rope

WINDOWS_KEY = "attention_windows"
"""Ours. An engine keeps it in its config.json, and the server must be told each layer's."""

_QWENS = (families.QWEN2, families.QWEN3, families.QWEN3_MOE)
_LLAMAS = (
    *(families.LLAMA, families.MISTRAL, families.MINISTRAL, families.MIXTRAL),
    *(families.GRANITE, families.GRANITE_MOE),
)
_SCALING_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "beta_fast", "beta_slow", "original_max_position_embeddings"),
}


def is_qwen(model: Architecture) -> bool:
    return model.family in _QWENS


def can_speculate(model: Architecture) -> bool:
    """The layers of Gemma and Phi-3 take no draft tokens."""
    return model.family in (*_LLAMAS, *_QWENS) and not any(model.windows)


def uncompilable_features(model: Architecture, pipeline_parallel: int) -> Iterator[str]:
    """Whatever the precision."""
    family, rope = model.family, model.ropes[-1]
    if family not in (*_LLAMAS, *_QWENS, families.GEMMA3, families.PHI3):
        yield f"the architecture {family.name}"
    if rope.rope_type == "longrope":  # it never rotates a sequence's earlier keys again
        yield "longrope RoPE scaling"
    if rope.partial_rotary_factor != 1:
        yield "partial_rotary_factor"
    if rope.rope_type == "yarn" and (rope.attention_factor or not rope.truncate):
        yield "YaRN with attention_factor or truncate"
    if model.logit_cap:
        yield "final_logit_softcapping"
    if model.experts and len(model.experts.layers) < model.layers:
        yield "experts in only some layers"
    if model.experts and model.activation != "silu":
        yield "experts with GELU"
    if is_qwen(model) and model.attention_bias:  # the builder would drop it, with only a warning
        yield "attention_bias, since a Qwen engine has no bias on o_proj"
    if len(set(model.windows)) > 1 and pipeline_parallel > 1:
        yield "pipeline stages where only some layers have a sliding window"
    if family == families.GEMMA3:
        yield from _of_gemma(model)
    elif len(set(model.ropes)) > 1:
        yield "RoPE settings that differ between layers"
    if family == families.PHI3:
        yield from _of_phi(model, pipeline_parallel)


def _of_gemma(model: Architecture) -> Iterator[str]:
    if any(_scaling(each) for each in model.ropes):  # it would scale the windowed layers too
        yield "Gemma 3 with RoPE scaling, as from 4B up"
    pattern, layers = _window_pattern(model), range(1, model.layers + 1)
    if [rope == model.ropes[0] for rope in model.ropes] != [bool(n % pattern) for n in layers]:
        yield "Gemma 3 with layer_types that do not repeat"


def _of_phi(model: Architecture, pipeline_parallel: int) -> Iterator[str]:
    if pipeline_parallel > 1:
        yield "Phi-3 in pipeline stages"
    if model.head_size * model.heads != model.hidden_size:
        yield "Phi-3 with a head_dim of its own"
    if model.activation != "silu" or _scaling(model.ropes[0]):
        yield "Phi-3 with GELU or RoPE scaling"


def family_settings(model: Architecture) -> dict[str, Any]:
    """The part of a checkpoint's config.json that depends on the family."""
    family, rope = model.family, model.ropes[0]
    is_joined = model.experts or family == families.PHI3
    activation = "silu" if model.activation == "silu" else "gelu_pytorch_tanh"
    settings: dict[str, Any] = {
        "architecture": (families.MISTRAL if family == families.MINISTRAL else family).name,
        "intermediate_size": model.mlp_size,
        "hidden_act": "swiglu" if is_joined else activation,
        "rotary_base": rope.rope_theta,
        "rotary_scaling": _scaling(rope),
        "attn_bias": model.attention_bias or family.has_qkv_bias,
        "mlp_bias": model.mlp_bias,
    }
    if any(model.windows):
        settings[WINDOWS_KEY] = model.windows
    if experts := model.experts:
        mode = int(experts.normalizes)
        mixture = {"num_experts": experts.count, "top_k": experts.chosen}
        settings["moe"] = mixture | {"normalization_mode": mode}
        settings["moe_intermediate_size" if is_qwen(model) else "intermediate_size"] = experts.size
    if is_qwen(model):
        settings |= {"qwen_type": family.model_type, "seq_length": model.context_tokens}
    if "attention_multiplier" in family.defaults:
        settings |= {
            "attention_multiplier": model.attention_scale * math.sqrt(model.head_size),
            "embedding_multiplier": model.embedding_scale,
            "residual_multiplier": model.residual_scale,
            "output_multiplier_scale": 1 / model.logit_divisor,
        }
    if family == families.GEMMA3:
        pattern = _window_pattern(model)
        settings |= {
            "query_pre_attn_scalar": round(model.attention_scale**-2, 6),
            "_sliding_window_pattern": pattern,
            "sliding_window": model.windows[0] or model.context_tokens,
            "rope_local_base_freq": rope.rope_theta,
            "rotary_base": model.ropes[min(pattern, model.layers) - 1].rope_theta,
        }
    return settings


def _window_pattern(model: Architecture) -> int:
    """Every so many layers, one rotates unlike the first."""
    others = (n for n, rope in enumerate(model.ropes, 1) if rope != model.ropes[0])
    return next(others, model.layers + 1)


def _scaling(rope: Rope) -> dict[str, Any] | None:
    if rope.rope_type not in _SCALING_KEYS:
        return None
    keys = _SCALING_KEYS[rope.rope_type]
    if rope.mscale and rope.mscale_all_dim:
        keys += ("mscale", "mscale_all_dim")
    return {key: getattr(rope, key) for key in ("rope_type", *keys)}
