"""Where an encoder is run from: its source, or if that has no ONNX file, an export of it.

A build keeps its exports in the store. Those of models that are served with no build are kept in
Hugging Face's cache for derived files, under a name that changes with the source's files.
"""

import hashlib
from pathlib import Path

import huggingface_hub

from headrace.core import hub
from headrace.core.config.models import Classifier, OnnxModel
from headrace.core.errors import SetupError
from headrace.core.files import locked
from headrace.runtime.encoders.description import Description, describe, describe_transformer
from headrace.runtime.settings import TrainedHead

_EXPORT_FORMAT = 1


def check_settings(model: OnnxModel) -> None:
    """That it is of the right kind, and states nothing that we cannot do. It needs no weights."""
    found = _describe(model, hub.fetch_encoder_settings(model))
    if found.is_cross_encoder or not _has_old_head(model):  # an old head has settled the rest
        found.require_kind(model)


def fetch_runnable(model: OnnxModel) -> Description:
    check_settings(model)
    if not hub.needs_export(model):
        return _describe(model, hub.fetch_encoder(model))
    return _describe(model, keep_export(hub.fetch_encoder_weights(model), model.source))


def keep_export(source: Path, name: str) -> Path:
    """Whoever comes second waits, and then finds the work done."""
    if not (out := kept_export(source)).is_dir():
        try:
            from headrace.runtime.encoders.export import export
        except ModuleNotFoundError as error:
            raise SetupError(
                f"{name} has no ONNX file of its weights, and exporting it needs {error.name}; "
                "run pip install '.[local]', or name a folder that `headrace export` has written"
            ) from None
        with locked(out.with_suffix(".lock")):
            if not out.is_dir():
                export(source, name, out)
    return out


def kept_export(source: Path) -> Path:
    """Where the export of a folder is, or will be."""
    paths = hub.files_in(source, hub.EXPORTED_FILES)
    marks = [(str(each.resolve()), each.stat().st_size, each.stat().st_mtime_ns) for each in paths]
    name = hashlib.sha256(repr((_EXPORT_FORMAT, marks)).encode()).hexdigest()[:16]
    try:
        return Path(huggingface_hub.cached_assets_path("headrace", "onnx", "exports"), name)
    except OSError as error:
        raise SetupError(f"cannot keep an export: {error}; set HF_HOME to a folder") from None


def _describe(model: OnnxModel, folder: Path) -> Description:
    """A classifier's head must get the vectors that it was trained on."""
    return (describe_transformer if _has_old_head(model) else describe)(folder, model.source)


def _has_old_head(model: OnnxModel) -> bool:
    head = model.head if isinstance(model, Classifier) else None
    return head is not None and not TrainedHead.read(Path(head)).as_published
