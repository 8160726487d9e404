"""Whether a checkpoint's weights are all there, found without downloading them."""

import importlib.util
import struct
from pathlib import Path

from headrace.builders.tables import parsed_json
from headrace.core.checkpoint import Architecture
from headrace.core.config.models import Checkpoint, OnnxModel
from headrace.core.errors import SetupError
from headrace.core.hub import (
    WEIGHT_FILES,
    fetch_encoder_settings,
    fetch_text_files,
    file_names,
    needs_export,
)
from headrace.core.tensors import INDEX_FILE, Shapes, check_tensors, plain_name, weight_files
from headrace.runtime.encoders.folders import check_settings

_MAX_HEADER_BYTES = 100_000_000  # as in safetensors itself
_LFS_POINTER = b"version https://git-lfs"


def check_llm_files(llm: Checkpoint) -> None:
    folder = fetch_text_files(llm)
    shards = weight_files(folder)
    if all((folder / each).exists() for each in shards):
        held = held_tensors(folder)
        if model := Architecture.find(folder, llm.source):
            check_tensors(model, held, llm.source)
        return
    names = file_names(llm)
    if INDEX_FILE in names and not (folder / INDEX_FILE).exists():  # it comes with the weights
        return
    if missing := [each for each in shards if each not in names]:
        advice = ""
        if any(each.endswith((".bin", ".pt", ".pth", ".gguf")) for each in names):
            advice = "; only safetensors are read, so save it again with save_pretrained"
        raise SetupError(f"{llm.source} has no {missing[0]}{advice}")


def check_encoder_files(encoder: OnnxModel) -> None:
    check_settings(encoder)
    folder = fetch_encoder_settings(encoder)
    if needs_export(encoder):
        for each in folder.glob(WEIGHT_FILES[0]):
            tensors_in(each)
    elif (path := folder / encoder.file).is_file():
        _start_of(path)
        if importlib.util.find_spec("onnxruntime"):
            from headrace.builders.quality.encoders import try_out

            try_out(encoder)
    elif encoder.file not in (names := file_names(encoder)):
        graphs = [each for each in names if each.endswith(".onnx")]
        advice = "save it as safetensors, and leave `file` out, to have it exported"
        advice = f"set `file` to {graphs[0]}" if graphs else advice
        raise SetupError(f"{encoder.source} has no {encoder.file}; {advice}")


def held_tensors(folder: Path) -> Shapes:
    files = [tensors_in(folder / each) for each in weight_files(folder)]
    return {name: shape for file in files for name, shape in file.items()}


def tensors_in(path: Path) -> Shapes:
    """A file is the length of its header, the header in JSON, and the tensors' bytes."""
    try:
        (length,) = struct.unpack_from("<Q", _start_of(path))
        header = parsed_json(_start_of(path, 8 + min(length, _MAX_HEADER_BYTES))[8:].decode())
        ends = {key: each["data_offsets"][1] for key, each in header.items() if key[:2] != "__"}
        if path.stat().st_size == 8 + length + max(ends.values()):
            return {plain_name(key): tuple(header[key]["shape"]) for key in ends}
    except (struct.error, ValueError, LookupError, TypeError, AttributeError):
        pass
    raise SetupError(f"{path} is cut short, or is not a safetensors file; copy it again")


def _start_of(path: Path, size: int = len(_LFS_POINTER)) -> bytes:
    try:
        with path.open("rb") as file:
            start = file.read(size)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if start.startswith(_LFS_POINTER):
        raise SetupError(f"{path} is only a Git LFS pointer; run `git lfs pull` there")
    return start
