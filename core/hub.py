"""Finding a model's files: in a folder, or on the Hugging Face Hub.

huggingface_hub does the work, so HF_TOKEN, HF_HOME, HF_ENDPOINT and HF_HUB_OFFLINE apply.
"""

import fnmatch
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants as hub_constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import tqdm

from headrace.core.config.models import ONNX_FILE, Checkpoint, OnnxModel
from headrace.core.errors import SetupError
from headrace.core.names import ADAPTER_SETTINGS, ADAPTER_WEIGHTS

TOKENIZER_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
SETTINGS_FILES = ("config.json", "hf_quant_config.json")
# An adapter's settings are fetched too, so that one beside a model's weights is noticed.
TEXT_FILES = (*SETTINGS_FILES, *TOKENIZER_FILES, ADAPTER_SETTINGS)
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # TensorRT-LLM opens them
LLM_FILES = (*TEXT_FILES, *_PROCESSOR_FILES, *WEIGHT_FILES)
ADAPTER_FILES = (ADAPTER_SETTINGS, ADAPTER_WEIGHTS)
ENCODER_SETTINGS = (
    *TEXT_FILES,
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
    *("[1-9]*_*/config.json", "[1-9]*_*/model.safetensors"),  # of the modules after the first
)
# An older folder has its vocabulary in these, from which an export writes tokenizer.json.
_VOCABULARY_FILES = ("vocab.txt", "vocab.json", "merges.txt", "*.model")
EXPORTED_FILES = (*ENCODER_SETTINGS, *_VOCABULARY_FILES, *WEIGHT_FILES)


class OutOfReach(SetupError):
    """The model may be sound, but this machine has no network or no token to see it with."""


class _SlowProgress(tqdm):
    """A progress bar that stays hidden when everything is cached."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "delay": 1.0})  # type: ignore[no-untyped-call]


def fetch_settings(checkpoint: Checkpoint) -> Path:
    """The folder with a model's config.json; all else may be absent."""
    return _fetch(checkpoint, SETTINGS_FILES, required=["config.json"])


def fetch_text_files(checkpoint: Checkpoint) -> Path:
    """The folder with a model's settings and tokenizer; its weights may be absent."""
    return _fetch(checkpoint, TEXT_FILES, required=["tokenizer.json"])


def fetch_llm(checkpoint: Checkpoint) -> Path:
    return _fetch(checkpoint, LLM_FILES, required=["config.json", "model*.safetensors"])


def fetch_adapter(adapter: Checkpoint) -> Path:
    """With the tokenizer's settings too, if it was saved with them."""
    patterns = (*ADAPTER_FILES, "tokenizer_config.json", "chat_template.jinja")
    return _fetch(adapter, patterns, required=ADAPTER_FILES)


def fetch_encoder_settings(checkpoint: Checkpoint) -> Path:
    """The folder with all of an encoder but its transformer's weights."""
    return _fetch(checkpoint, ENCODER_SETTINGS, required=["tokenizer*.json"])


def fetch_encoder(encoder: OnnxModel) -> Path:
    return _fetch(encoder, encoder_files(encoder), required=["tokenizer.json", encoder.file])


def fetch_encoder_weights(checkpoint: Checkpoint) -> Path:
    """What an export is made from."""
    return _fetch(checkpoint, EXPORTED_FILES, required=["config.json", WEIGHT_FILES[0]])


def encoder_files(encoder: OnnxModel) -> list[str]:
    # Large ONNX models keep their weights beside the graph, as model.onnx_data.
    return [*ENCODER_SETTINGS, f"{encoder.file}*"]


def needs_export(encoder: OnnxModel) -> bool:
    """Whether it has safetensors, and no ONNX file of them. A `file` that is named must exist."""
    folder = fetch_encoder_settings(encoder)
    if encoder.file != ONNX_FILE:
        return False
    if (folder / ONNX_FILE).exists():
        return Path(encoder.source).is_dir() and _has_other_weights(folder)
    try:
        names = file_names(encoder)
    except OutOfReach:
        if not any(folder.glob(WEIGHT_FILES[0])):
            raise
        return True
    return ONNX_FILE not in names and bool(fnmatch.filter(names, WEIGHT_FILES[0]))


def file_names(checkpoint: Checkpoint) -> list[str]:
    """Of all its files, whether or not they have been downloaded."""
    if (folder := Path(checkpoint.source)).is_dir():
        return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    with _asking_hub(checkpoint):
        found = huggingface_hub.model_info(checkpoint.source, revision=checkpoint.revision)
    return [each.rfilename for each in found.siblings or []]


def files_in(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def _has_other_weights(folder: Path) -> bool:
    if not (weights := files_in(folder, WEIGHT_FILES[:1])):
        return False
    try:
        from headrace.core.onnx_weights import lacks_weights
    except ModuleNotFoundError:
        raise SetupError(
            f"{folder} has both safetensors and {ONNX_FILE}, and comparing them needs onnx; run "
            "pip install onnx, or remove the one that is not to be served"
        ) from None
    return lacks_weights(folder / ONNX_FILE, weights)


def _fetch(checkpoint: Checkpoint, patterns: Sequence[str], required: Sequence[str]) -> Path:
    folder = Path(checkpoint.source)
    advice = ""
    if not folder.is_dir():
        if folder.is_absolute():
            raise SetupError(f"the model folder {folder} does not exist")
        folder = _download(checkpoint, patterns)
        advice = ", or the Hub is out of reach and the file is not cached"
    for pattern in required:
        if not any(folder.glob(pattern)):
            raise SetupError(f"{checkpoint.source} has no {pattern}{advice}")
    return folder


def _download(checkpoint: Checkpoint, patterns: Sequence[str]) -> Path:
    with _asking_hub(checkpoint):
        return Path(
            huggingface_hub.snapshot_download(
                checkpoint.source,
                revision=checkpoint.revision,
                allow_patterns=list(patterns),
                tqdm_class=_SlowProgress,
            )
        )


@contextmanager
def _asking_hub(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client's versions raise from different HTTP libraries
        kind = SetupError if _does_not_exist(error) else OutOfReach
        raise kind(f"cannot download {checkpoint.source}: {_reason(error)}") from error


def _does_not_exist(error: Exception) -> bool:
    absent = (
        hub_errors.HFValidationError,
        hub_errors.RepositoryNotFoundError,
        hub_errors.RevisionNotFoundError,
    )
    return isinstance(error, absent) and not isinstance(error, hub_errors.GatedRepoError)


def _reason(error: Exception) -> str:
    response = getattr(error.__cause__ or error, "response", None)
    if hub_constants.HF_HUB_OFFLINE:
        return "it is not cached, and HF_HUB_OFFLINE is set"
    if isinstance(error, hub_errors.HFValidationError):
        return "that is neither a folder nor a Hub id such as owner/name"
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return "it has no such revision"
    if getattr(response, "status_code", None) in (401, 403, 404):
        return "check its name; if it is private or gated, get access and set HF_TOKEN"
    if isinstance(error, hub_errors.LocalEntryNotFoundError):
        return "the Hub is out of reach, and it is not cached"
    return " ".join(str(error).split())
