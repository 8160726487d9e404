"""How a checkpoint is quantized, as ModelOpt or compressed-tensors wrote it down."""

import fnmatch
import re
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from headrace.core.errors import UnknownModel

Scaling = Literal["per-channel", "per-tensor", "per-block"]

TEXT_PREFIXES = {
    "language_model.model.": "model.",
    "model.language_model.": "model.",
    "language_model.lm_head": "lm_head",
}
"""How names begin in a multimodal checkpoint, and in one of text alone."""

MODELOPT_ALGORITHMS: dict[Scaling, str] = {
    "per-channel": "FP8_PER_CHANNEL_PER_TOKEN",
    "per-tensor": "FP8",
}


@dataclass(frozen=True, slots=True)
class Fp8Format:
    producer: Literal["modelopt", "compressed-tensors", "fp8"]
    scaling: Scaling
    """Per channel goes with activations scaled per token; per tensor, with one fixed scale."""
    kv_cache: bool = False
    kept: tuple[str, ...] = ()
    """Patterns for the modules that stay in 16 bits."""

    def keeps(self, module: str) -> bool:
        """By its name in a checkpoint of text alone."""
        names = [module] + [
            prefix + module.removeprefix(plain)
            for prefix, plain in TEXT_PREFIXES.items()
            if module.startswith(plain)
        ]
        return any(each.match(name) for each in _compiled(self.kept) for name in names)


@cache
def _compiled(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    """Shell patterns become one expression, since a large mixture has 20,000 modules."""
    shell = [each for each in patterns if not each.startswith("re:")]
    joined = "|".join(fnmatch.translate(each + end) for each in shell for end in ("", ".*"))
    expressions = [each.removeprefix("re:") for each in patterns if each.startswith("re:")]
    return [re.compile(each) for each in (*expressions, joined) if each]


def read_format(config: dict[str, Any], modelopt: dict[str, Any], source: str) -> Fp8Format | None:
    """From config.json and hf_quant_config.json. None is an unquantized checkpoint."""
    declared = config.get("quantization_config") or {}
    method = "modelopt" if modelopt else declared.get("quant_method")
    if method is None:
        return None
    found = None
    if method == "modelopt":
        found = _modelopt(modelopt.get("quantization") or declared)
    elif method == "compressed-tensors":
        found = _compressed_tensors(declared)
    elif method == "fp8" and declared.get("weight_block_size") == [128, 128]:
        found = Fp8Format("fp8", "per-block")
    if found is None:
        raise UnknownModel(
            f"{source} is quantized in a way that Headrace cannot read ({method}); use its 16-bit "
            "original, an FP8 checkpoint with per-channel or static per-tensor scales, or the "
            "runtime tensorrt-llm-api",
            f"{method} weights that are not plain FP8",
        )
    return found


def _modelopt(settings: dict[str, Any]) -> Fp8Format | None:
    for scaling, algorithm in MODELOPT_ALGORITHMS.items():
        if settings.get("quant_algo") == algorithm:
            fp8_cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
            kept = settings.get("exclude_modules") or settings.get("ignore") or ()
            return Fp8Format("modelopt", scaling, bool(fp8_cache), tuple(kept))
    return None


def _compressed_tensors(settings: dict[str, Any]) -> Fp8Format | None:
    groups = list((settings.get("config_groups") or {}).values())
    if len(groups) != 1:
        return None
    weights, inputs = groups[0].get("weights") or {}, groups[0].get("input_activations") or {}
    if any((each.get("type"), each.get("num_bits")) != ("float", 8) for each in (weights, inputs)):
        return None
    schemes: dict[tuple[Any, ...], Scaling] = {
        ("channel", "token", True): "per-channel",
        ("tensor", "tensor", False): "per-tensor",
        ("block", "group", True): "per-block",
    }
    scheme = (weights.get("strategy"), inputs.get("strategy"), bool(inputs.get("dynamic")))
    if scheme not in schemes:
        return None
    fp8_cache, kept = settings.get("kv_cache_scheme"), settings.get("ignore") or ()
    return Fp8Format("compressed-tensors", schemes[scheme], bool(fp8_cache), tuple(kept))
