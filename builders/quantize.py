"""Quantizing a checkpoint to FP8 with NVIDIA's ModelOpt."""

import copy
import shutil
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers

from headrace.builders.recipes import planned_format
from headrace.builders.tables import read_texts
from headrace.core.checkpoint import Architecture
from headrace.core.config.engines import Quantization
from headrace.core.errors import SetupError
from headrace.core.fp8 import Fp8Format
from headrace.core.hub import TOKENIZER_FILES, files_in
from headrace.core.text.tokenizer import Tokenizer

with warnings.catch_warnings(action="ignore"):  # about every optional package that is absent
    import modelopt.torch.export as modelopt_export
    import modelopt.torch.quantization as modelopt

Rows = list[list[int]]

_CALIBRATION_TEXTS = 512
_CALIBRATION_TOKENS = 512
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def quantize(
    source: Path, out: Path, recipe: Quantization, track: Callable[[Rows], Iterable[list[int]]]
) -> None:
    """Fill `out` with a Hugging Face checkpoint. `track` shows the calibration's progress."""
    architecture = Architecture.read(source)
    planned = planned_format(recipe, architecture)
    rows = _calibration_rows(source, recipe, architecture)
    model = _load(source, architecture)

    def calibrate(model: Any) -> None:
        for row in track(rows):  # one at a time, since padding would be measured too
            model.model(torch.tensor([row], device=model.device), use_cache=False)

    with warnings.catch_warnings(action="ignore"):
        modelopt.quantize(model, modelopt_config(planned), calibrate)
        if planned.scaling == "per-tensor":
            share_fused_scales(model)
        modelopt_export.export_hf_checkpoint(model, export_dir=out)
    for path in files_in(source, TOKENIZER_FILES):
        shutil.copyfile(path, out / path.name)
    _verify(out, architecture, planned)


def modelopt_config(planned: Fp8Format) -> dict[str, Any]:
    static = planned.scaling == "per-tensor"
    base = modelopt.FP8_DEFAULT_CFG if static else modelopt.FP8_PER_CHANNEL_PER_TOKEN_CFG
    config: dict[str, Any] = copy.deepcopy(base)
    if planned.kv_cache:
        config["quant_cfg"] |= modelopt.FP8_KV_CFG["quant_cfg"]
    config["quant_cfg"] |= {f"{block}.*_proj.*": {"enable": False} for block in planned.kept}
    return config


def share_fused_scales(model: Any) -> None:
    """TensorRT-LLM joins these under one scale. Rounding them twice would escape the gate."""
    for module in model.modules():
        for names in _FUSED:
            quantizers = [getattr(module, n).weight_quantizer for n in names if hasattr(module, n)]
            if quantizers and quantizers[0].is_enabled:
                largest = max(quantizer.amax for quantizer in quantizers)
                for quantizer in quantizers:
                    quantizer.amax = largest.clone()


def _calibration_rows(source: Path, recipe: Quantization, architecture: Architecture) -> Rows:
    if recipe.calibration is None:
        # Only the cache has a scale to find, and ModelOpt gives it 1 unless values pass 448.
        return [list(range(16))]
    texts = read_texts(Path(recipe.calibration))
    chosen = Random(0).sample(texts, min(len(texts), _CALIBRATION_TEXTS))
    tokenizer = Tokenizer(source)
    limit = min(_CALIBRATION_TOKENS, architecture.context_tokens)
    starts = [text[: limit * tokenizer.longest_token_chars] for text in chosen]
    return [row[:limit] for row in tokenizer.encode_all(starts, framed=True) if row]


def _load(source: Path, architecture: Architecture) -> Any:
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    # transformers 4 silently falls back to a base of 10,000 on a config that version 5 saved.
    config.rope_theta, config.rope_scaling = architecture.rope_base, architecture.rope_settings
    return transformers.AutoModelForCausalLM.from_pretrained(
        source,
        config=config,
        dtype=torch.float16 if config.dtype == torch.float16 else torch.bfloat16,
        device_map="auto" if torch.cuda.is_available() else None,
        trust_remote_code=False,
        use_safetensors=True,
    )


def _verify(out: Path, original: Architecture, planned: Fp8Format) -> None:
    """Both as we read the export, and as the transformers inside TensorRT-LLM will."""
    exported = Architecture.read(out)
    theirs = transformers.AutoConfig.from_pretrained(out, trust_remote_code=False)
    fp8, layers = exported.fp8, original.layers
    checks = {
        "the architecture": replace(exported, fp8=None) == original,
        "the RoPE base": theirs.rope_theta == original.rope_base,
        "the RoPE scaling": theirs.rope_scaling == original.rope_settings,
        "the recipe": fp8 and replace(fp8, kept=planned.kept) == planned,
        "the kept layers": fp8 and fp8.kept_projections(layers) == planned.kept_projections(layers),
    }
    if wrong := [name for name, holds in checks.items() if not holds]:
        raise SetupError(f"ModelOpt's export has changed {wrong[0]}; use nvidia-modelopt 0.37")
