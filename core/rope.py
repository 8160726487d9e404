"""A model's rotary position embeddings, as transformers 4 and 5 each write them in config.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from headrace.core.checked_keys import Factors, Name, Number, Positive, Size, Switch, checked

FULL, SLIDING = "full_attention", "sliding_attention"

_NEEDS = {
    "default": (),
    # It changes nothing up to max_position_embeddings, which is the context that we give it.
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "longrope": ("short_factor", "long_factor"),
}
ROPE_TYPES = tuple(_NEEDS)


@dataclass(frozen=True, slots=True)
class Rope:
    """One layer's, under the names that transformers 5 gives them."""

    rope_type: Name
    rope_theta: Positive
    original_max_position_embeddings: Size
    partial_rotary_factor: Positive = 1.0
    factor: Positive | None = None
    attention_factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: Switch = True
    mscale: Number = 0
    mscale_all_dim: Number = 0
    short_factor: Factors | None = None
    long_factor: Factors | None = None

    def __post_init__(self) -> None:
        for key in ("rope_theta", "original_max_position_embeddings"):
            if getattr(self, key) <= 1:
                raise ValueError(f"{key} must be above 1")
        if self.partial_rotary_factor > 1:
            raise ValueError("partial_rotary_factor must be at most 1")
        for key in _NEEDS.get(self.rope_type, ()):
            if getattr(self, key) is None:
                raise ValueError(f"{self.rope_type} RoPE scaling needs {key}")

    @classmethod
    def read(cls, settings: Mapping[str, Any], layer_type: str = FULL) -> Self:
        """`settings` has the family's defaults filled in."""
        stated = settings["max_position_embeddings"]
        given = {"original_max_position_embeddings": stated} | rope_parameters(settings, layer_type)
        rope = checked(cls, given)
        if rope.factor is None and rope.rope_type in ("yarn", "longrope"):
            factor = stated / rope.original_max_position_embeddings
            return replace(rope, factor=factor)
        return rope

    def rotated_size(self, head_size: int) -> int:
        return int(head_size * self.partial_rotary_factor)

    def check_head_size(self, head_size: int) -> None:
        pairs, odd = divmod(self.rotated_size(head_size), 2)
        if odd or not pairs or head_size % 2:
            raise ValueError("head_dim, and the part of it that is rotated, must be even")
        lengths = {len(each or ()) for each in (self.short_factor, self.long_factor)}
        if self.rope_type == "longrope" and lengths != {pairs}:
            raise ValueError(f"short_factor and long_factor must each have {pairs} numbers")

    @property
    def magnitude(self) -> float:
        """What the rotated part of each query and key is multiplied by."""
        factor = max(1.0, self.factor or 1.0)
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.rope_type == "longrope":
            return math.sqrt(1 + math.log(factor, self.original_max_position_embeddings))
        growth = 0.1 * math.log(factor)
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    @property
    def short_tokens(self) -> int | None:
        """LongRoPE rotates all of a sequence's tokens differently once it has more than these."""
        return self.original_max_position_embeddings if self.rope_type == "longrope" else None


def rope_parameters(settings: Mapping[str, Any], layer_type: str = FULL) -> dict[str, Any]:
    """All that is stated for one type of layer, gathered from wherever either version puts it."""
    newer, older = (_object(settings.get(key)) for key in ("rope_parameters", "rope_scaling"))
    base = settings.get("rope_theta")
    if FULL in newer or SLIDING in newer:
        newer = _object(newer.get(layer_type))
    if layer_type == SLIDING and "rope_local_base_freq" in settings:
        base, older = settings["rope_local_base_freq"], {}
    found = {"rope_theta": base, "partial_rotary_factor": settings.get("partial_rotary_factor")}
    found |= {key: newer[key] for key in found if key in newer} | (older or newer)
    kind = str(found.get("rope_type") or found.get("type") or "default")
    if kind in ("su", "yarn") and "long_factor" in found:  # Phi-3's earlier names for it
        kind = "longrope"
    original = settings.get("original_max_position_embeddings")
    if original and kind in ("llama3", "yarn", "longrope"):
        found["original_max_position_embeddings"] = original
    found |= {"rope_type": kind, "type": None}
    return {key: value for key, value in found.items() if value is not None}


def older_spelling(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that transformers 4 needs. Without them it takes a base of 10,000, in silence."""
    if not (newer := _object(settings.get("rope_parameters"))):
        return {}
    scaling = rope_parameters(settings)
    keys: dict[str, Any] = {
        key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling
    }
    if scaling["rope_type"] == "longrope":  # Phi-3's config takes no other spelling
        scaling["type"] = scaling.pop("rope_type")
        if original := scaling.pop("original_max_position_embeddings", None):
            keys["original_max_position_embeddings"] = original
    if local_base := _object(newer.get(SLIDING)).get("rope_theta"):
        keys["rope_local_base_freq"] = local_base
    return keys | {"rope_scaling": None if scaling.get("rope_type") == "default" else scaling}


def _object(value: Any) -> dict[str, Any]:
    if value and not isinstance(value, dict):
        raise ValueError("rope_scaling and rope_parameters must be objects")
    return value or {}
