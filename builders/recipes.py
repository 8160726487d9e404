"""What a recipe will make of a model, worked out before any weights are read."""

import fnmatch

from headrace.core.checkpoint import Architecture
from headrace.core.config.engines import Quantization
from headrace.core.errors import ConfigError
from headrace.core.fp8 import Fp8Format


def planned_format(recipe: Quantization, architecture: Architecture) -> Fp8Format:
    """A block stays in 16 bits if a pattern matches it, its layer, or one of its projections."""
    blocks = architecture.blocks
    kept = {block for block in blocks if block.endswith("self_attn") and not recipe.attention}
    for pattern in recipe.keep:
        matched = [block for block in blocks if _matches(block, blocks[block], pattern)]
        if not matched and pattern.strip("*") != "lm_head":  # which is never quantized
            raise ConfigError(
                f"the pattern {pattern!r} matches no layer; they have names like "
                f"model.layers.0.self_attn and {list(blocks)[-1]}"
            )
        kept.update(matched)
    if len(kept) == len(blocks):
        raise ConfigError("the recipe keeps every layer in 16 bits; there is nothing to quantize")
    in_order = tuple(block for block in blocks if block in kept)
    return Fp8Format("modelopt", recipe.recipe, recipe.kv_cache, in_order)


def _matches(block: str, projections: tuple[str, ...], pattern: str) -> bool:
    layer = block.rpartition(".")[0]
    names = [layer, block, *(f"{block}.{projection}" for projection in projections)]
    return any(fnmatch.filter(names, each) for each in (pattern, f"*.{pattern}"))
