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
from headrace.builders.weight_files import held_tensors
from headrace.core.checkpoint import Architecture, read_settings
from headrace.core.config.engines import Quantization
from headrace.core.decoder_settings import text_settings
from headrace.core.errors import SetupError
from headrace.core.fp8 import Fp8Format
from headrace.core.hub import TOKENIZER_FILES, files_in
from headrace.core.rope import Rope, older_spelling
from headrace.core.tensors import HEAD, check_tensors
from headrace.core.text.tokenizer import Tokenizer
from headrace.runtime.engine.weights import Weights

with warnings.catch_warnings(action="ignore"):  # about every optional package that is absent
    import modelopt.torch.export as modelopt_export
    import modelopt.torch.quantization as modelopt

Rows = list[list[int]]

_CALIBRATION_TEXTS = 512
_CALIBRATION_TOKENS = 512
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))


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
        target = out / path.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)
    _verify(out, architecture, planned)


def modelopt_config(planned: Fp8Format) -> dict[str, Any]:
    static = planned.scaling == "per-tensor"
    base = modelopt.FP8_DEFAULT_CFG if static else modelopt.FP8_PER_CHANNEL_PER_TOKEN_CFG
    config: dict[str, Any] = copy.deepcopy(base)
    if planned.kv_cache:
        config["quant_cfg"] |= modelopt.FP8_KV_CFG["quant_cfg"]
    for block in planned.kept:
        for part in ("weight", "input"):
            config["quant_cfg"][f"{block}.*.{part}_quantizer"] = {"enable": False}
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
    """Of a multimodal checkpoint, only the text model."""
    held = held_tensors(source)
    check_tensors(architecture, held, str(source))
    config = _config(source, architecture, has_own_head=HEAD in held and _has_own_head(source))
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source,
        config=config,
        dtype=torch.float16 if config.dtype == torch.float16 else torch.bfloat16,
        device_map="auto" if torch.cuda.is_available() else None,
        key_mapping={r"^model\.language_model\.": "model."},  # it strips the older prefix itself
        output_loading_info=True,
        trust_remote_code=False,
        use_safetensors=True,
    )
    if missing := report["missing_keys"]:  # which it has filled with random numbers
        raise SetupError(f"transformers cannot find {missing[0]} in {source}; save it again")
    if (experts := architecture.experts) and experts.names.stacked:
        for block, names in architecture.blocks.items():
            for name in names if block.endswith(experts.names.block) else ():
                stack = model.get_submodule(f"{block}.{name}")
                model.set_submodule(f"{block}.{name}", _as_linear(stack))
    return model


def _config(source: Path, architecture: Architecture, *, has_own_head: bool) -> Any:
    """The text model's settings, spelled as transformers 4 needs them."""
    whole, family = read_settings(source / "config.json"), architecture.family
    stated = dict(whole.get("text_config") or whole) | older_spelling(text_settings(whole))
    stated |= {"model_type": family.model_type, "architectures": [family.name]}
    if architecture.experts and "num_experts" in family.defaults:  # version 5 renamed it
        stated["num_experts"] = architecture.experts.count
    if has_own_head:  # or it would be dropped
        stated["tie_word_embeddings"] = False
    return transformers.AutoConfig.for_model(**stated)


def _has_own_head(source: Path) -> bool:
    weights = Weights(source, torch.device("cpu"), torch.float32)
    return not weights.stored(HEAD).equal(weights.stored(f"{weights.embeddings_module}.weight"))


def _as_linear(stack: Any) -> torch.nn.Linear:
    """ModelOpt passes over experts that are stacked in one tensor, so it is shown one matrix.

    It calibrates on largest values, so one row of those is all that the matrix need be given.
    """
    experts, outputs, inputs = stack.weight.shape
    linear = torch.nn.Linear(inputs, experts * outputs, bias=False, device="meta")
    linear.weight = torch.nn.Parameter(stack.weight.data.flatten(0, 1), requires_grad=False)
    results = []

    def before(_: Any, arguments: tuple[Any, ...]) -> Any:
        results.append(stack(*arguments))
        return arguments[0].abs().amax(dim=0, keepdim=True)

    def restack(_: Any, state: dict[str, Any], prefix: str, *__: Any) -> None:
        for name in (f"{prefix}weight", f"{prefix}weight_scale"):
            if name in state and state[name].numel() > 1:
                state[name] = state[name].unflatten(0, (experts, outputs))

    linear.register_forward_pre_hook(before)
    linear.register_forward_hook(lambda *_: results.pop())
    linear.register_state_dict_post_hook(restack)  # type: ignore[no-untyped-call]
    return linear


def _verify(out: Path, original: Architecture, planned: Fp8Format) -> None:
    """Both as we read the export, and as the transformers inside TensorRT-LLM will."""
    exported = Architecture.read(out)
    check_tensors(exported, held_tensors(out), "ModelOpt's export")
    theirs = transformers.AutoConfig.from_pretrained(out, trust_remote_code=False).to_dict()
    theirs.pop("rope_parameters", None)
    fp8, tied = exported.fp8, original.tied_embeddings
    kept = replace(original, fp8=planned).kept_projections()
    checks = {
        "the architecture": replace(exported, fp8=None, tied_embeddings=tied) == original,
        "the RoPE settings": Rope.read(theirs)
        == Rope.read(text_settings(read_settings(out / "config.json"))),
        "the recipe": fp8 and replace(fp8, kept=planned.kept) == planned,
        "the kept layers": exported.kept_projections() == kept,
    }
    if wrong := [name for name, holds in checks.items() if not holds]:
        raise SetupError(f"ModelOpt's export has changed {wrong[0]}; use nvidia-modelopt 0.37")
