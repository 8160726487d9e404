"""A checkpoint as `LLM` must be shown it, to load the model that the gate has judged."""

import json
from pathlib import Path

from headrace.core.checkpoint import Architecture, read_settings
from headrace.core.fp8 import MODELOPT_ALGORITHMS
from headrace.core.rope import older_spelling

_QUANTIZATION = "hf_quant_config.json"


def write_view(source: Path, view: Path) -> None:
    """Fill `view` with links to the checkpoint's files, and with its settings spelled out."""
    model = Architecture.read(source)
    # Its transformers takes the RoPE base for 10,000 in a config that version 5 saved.
    config = read_settings(source / "config.json")
    settings = {"config.json": config | older_spelling(config)}
    if model.fp8 and model.fp8.producer == "modelopt":
        # Without this file it would read FP8 weights as plain numbers, with no scales.
        given = read_settings(source / _QUANTIZATION)
        quantization = {
            "quant_algo": MODELOPT_ALGORITHMS[model.fp8.scaling],
            "kv_cache_quant_algo": "FP8" if model.fp8.kv_cache else None,
            **given.get("quantization", {}),
            "exclude_modules": ["lm_head", *model.fp8.kept, *_kept(model)],
        }
        settings[_QUANTIZATION] = given | {"quantization": quantization}
    for name, content in settings.items():
        (view / name).write_text(json.dumps(content), encoding="utf-8")
    for path in source.iterdir():
        if path.name not in settings:
            (view / path.name).symlink_to(path.absolute())


def environment_for(model: Architecture) -> dict[str, str]:
    """Across GPUs, a Llama's fused kernels want an FP8 scale of every MLP, even one in 16 bits."""
    kept = _kept(model) if model.fp8 and model.fp8.scaling == "per-tensor" else []
    has_plain_mlp = any(name.endswith("gate_proj") for name in kept)
    return {"TRTLLM_LLAMA_EAGER_FUSION_DISABLED": "1"} if has_plain_mlp else {}


def _kept(model: Architecture) -> list[str]:
    """Each projection by name, since a pattern that names only its parent does not spare it."""
    modules = [f"{block}.{name}" for block, names in model.blocks.items() for name in names]
    return [each for each in modules if model.fp8 and model.fp8.keeps(each)]
