"""From a shipped name, a folder or a Hub id to a model whose step times can be estimated."""

from dataclasses import dataclass
from pathlib import Path

from headrace.control.simulation.shapes import ModelSettings, Shape
from headrace.core.checkpoint import Architecture, read_settings
from headrace.core.config.models import Checkpoint
from headrace.core.errors import ConfigError, SetupError, suggest
from headrace.core.fp8 import Fp8Format, read_format
from headrace.core.hub import fetch_settings
from headrace.core.rope import rope_parameters


@dataclass(frozen=True, slots=True)
class Model:
    source: str
    shape: Shape
    context_tokens: int | None = None
    fp8: Fp8Format | None = None
    """How the checkpoint is quantized already."""
    is_quantizable: bool = True
    """Whether `headrace build` can make FP8 of it."""
    has_window: bool = False


SHIPPED_MODELS = {
    "qwen3-0.6b": Model("Qwen/Qwen3-0.6B", Shape(28, 1024, 3072, 16, 8, 128, 151_936), 40_960),
    "qwen3-1.7b": Model("Qwen/Qwen3-1.7B", Shape(28, 2048, 6144, 16, 8, 128, 151_936), 40_960),
    "llama-3.1-8b": Model(
        "meta-llama/Llama-3.1-8B-Instruct", Shape(32, 4096, 14_336, 32, 8, 128, 128_256), 131_072
    ),
    "llama-3.1-70b": Model(
        "meta-llama/Llama-3.1-70B-Instruct", Shape(80, 8192, 28_672, 64, 8, 128, 128_256), 131_072
    ),
    "llama-3.1-405b": Model(
        "meta-llama/Llama-3.1-405B-Instruct",
        Shape(126, 16_384, 53_248, 128, 8, 128, 128_256),
        131_072,
    ),
}


def find_model(name: str) -> Model:
    if shipped := SHIPPED_MODELS.get(name.lower()):
        return shipped
    path = Path(name)
    if path.is_file():
        raise ConfigError(f"{name} is a file; name the folder that holds the model's config.json")
    if not path.is_dir() and "/" not in name:
        raise ConfigError(
            f"there is no profile of {name!r}; {suggest(name, SHIPPED_MODELS)} "
            "(or give a folder, or a Hub id such as owner/name)"
        )
    source = str(path.resolve()) if path.is_dir() else name
    folder = fetch_settings(Checkpoint(source=source))
    settings = ModelSettings(read_settings(folder / "config.json"), name)
    shape = settings.shape()
    try:
        fp8 = read_format(settings.values, read_settings(folder / "hf_quant_config.json"), name)
        rope_parameters(settings.values)
    except (AttributeError, TypeError, ValueError):
        raise ConfigError(
            f"config.json of {name} is not as transformers writes it; "
            "check its quantization_config and its rope settings"
        ) from None
    return Model(
        source, shape, settings.context_tokens, fp8, _is_quantizable(folder), settings.has_window
    )


def _is_quantizable(folder: Path) -> bool:
    try:
        Architecture.read(folder)
    except SetupError:
        return False
    return True
