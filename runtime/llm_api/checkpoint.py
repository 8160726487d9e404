"""A checkpoint as `LLM` must be shown it, to load the model that the gate has judged."""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open

from headrace.core.checkpoint import Architecture, read_fp8, read_model_settings, read_settings
from headrace.core.decoder_settings import text_settings
from headrace.core.errors import SetupError, UnknownModel
from headrace.core.fp8 import MODELOPT_ALGORITHMS
from headrace.core.rope import older_spelling
from headrace.core.tensors import EMBEDDINGS, HEAD, plain_name, weight_files
from headrace.core.text.tokenizer import Tokenizer

_QUANTIZATION = "hf_quant_config.json"


def write_view(source: Path, view: Path) -> None:
    """Fill `view` with links to the checkpoint's files, and with its settings spelled out."""
    settings = {"config.json": _config(source)}
    if quantization := _modelopt_settings(source):
        settings[_QUANTIZATION] = quantization
    for name, content in settings.items():
        (view / name).write_text(json.dumps(content), encoding="utf-8")
    for path in source.iterdir():
        if path.name not in settings:
            (view / path.name).symlink_to(path.absolute())


def vocab_size(source: Path) -> int:
    stated = text_settings(read_settings(source / "config.json")).get("vocab_size")
    return int(stated or Tokenizer(source).vocab_size)


def environment_for(model: Architecture | None) -> dict[str, str]:
    """Across GPUs, a Llama's fused kernels want an FP8 scale of every MLP, even one in 16 bits."""
    kept = _kept(model) if model and model.fp8 and model.fp8.scaling == "per-tensor" else []
    has_plain_mlp = any(name.endswith("gate_proj") for name in kept)
    return {"TRTLLM_LLAMA_EAGER_FUSION_DISABLED": "1"} if has_plain_mlp else {}


def _config(source: Path) -> dict[str, Any]:
    """As its transformers, which is version 4, must see it."""
    whole = read_model_settings(source, str(source))
    text, model = text_settings(whole), Architecture.find(source)
    changes = older_spelling(text)
    if model and model.experts and "num_experts" in model.family.defaults:
        changes["num_experts"] = model.experts.count  # which version 5 renamed
    if text.get("tie_word_embeddings") and {HEAD, EMBEDDINGS} <= _tensor_names(source):
        changes["tie_word_embeddings"] = False
    if isinstance(nested := whole.get("text_config"), dict):
        return whole | {"text_config": nested | changes}
    return whole | changes


def _tensor_names(source: Path) -> set[str]:
    files: list[Any] = [safe_open(source / each, "numpy") for each in weight_files(source)]
    return {plain_name(name) for file in files for name in file.keys()}  # noqa: SIM118


def _modelopt_settings(source: Path) -> dict[str, Any] | None:
    """Without this file it would read ModelOpt's weights as plain numbers, with no scales."""
    given = read_settings(source / _QUANTIZATION)
    try:
        fp8 = read_fp8(source, str(source))
    except UnknownModel:
        stated = read_settings(source / "config.json").get("quantization_config") or {}
        if given or stated.get("quant_method") != "modelopt":
            return None
        raise SetupError(f"{source} lacks {_QUANTIZATION}; export it again with ModelOpt") from None
    if fp8 is None or fp8.producer != "modelopt":
        return None
    model = Architecture.find(source)
    quantization = {
        "quant_algo": MODELOPT_ALGORITHMS[fp8.scaling],
        "kv_cache_quant_algo": "FP8" if fp8.kv_cache else None,
        **given.get("quantization", {}),
        "exclude_modules": ["lm_head", *fp8.kept, *(_kept(model) if model else [])],
    }
    return given | {"quantization": quantization}


def _kept(model: Architecture) -> list[str]:
    """Each projection by name, since a pattern that names only its parent does not spare it."""
    modules = [f"{block}.{name}" for block, names in model.blocks.items() for name in names]
    return [each for each in modules if model.fp8 and model.fp8.keeps(each)]
