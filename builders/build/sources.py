"""A build's inputs, pinned without downloading their weights."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from headrace.builders.build.steps import OUT, Step, fingerprint
from headrace.core import hub
from headrace.core.config.models import Checkpoint, OnnxModel

_SAMPLES, _SAMPLE_BYTES = 64, 1024


@dataclass(frozen=True, slots=True)
class Source:
    checkpoint: Checkpoint
    folder: Path
    revision: str
    """A Hub commit, or a fingerprint of a folder's files."""
    needs_export: bool = False
    """It is an encoder with no ONNX file of its weights."""

    @classmethod
    def find(cls, checkpoint: Checkpoint) -> Self:
        if isinstance(checkpoint, OnnxModel):
            folder, exported = hub.fetch_encoder_settings(checkpoint), hub.needs_export(checkpoint)
        else:
            folder, exported = hub.fetch_text_files(checkpoint), False
        if str(folder) != checkpoint.source:
            pinned = checkpoint.model_copy(update={"revision": folder.name})
            return cls(pinned, folder, folder.name, exported)
        source = cls(checkpoint, folder, "", exported)
        paths = [path for path in hub.files_in(folder, source.patterns) if path.is_file()]
        stats = {str(path.relative_to(folder)): path.stat() for path in paths}
        marks = {name: (each.st_size, each.st_mtime_ns) for name, each in stats.items()}
        return replace(source, revision=fingerprint(marks) + _sampled(paths))

    @property
    def on_hub(self) -> bool:
        return str(self.folder) != self.checkpoint.source

    @property
    def patterns(self) -> Sequence[str]:
        if self.needs_export:
            return hub.EXPORTED_FILES
        if isinstance(self.checkpoint, OnnxModel):
            return hub.encoder_files(self.checkpoint)
        return hub.LLM_FILES

    def download(self) -> None:
        if self.needs_export:
            hub.fetch_encoder_weights(self.checkpoint)
        elif isinstance(self.checkpoint, OnnxModel):
            hub.fetch_encoder(self.checkpoint)
        else:
            hub.fetch_llm(self.checkpoint)

    def export_step(self) -> Step:
        command = ["headrace", "export", str(self.folder), "--out", OUT]
        tools = ("onnx", "torch", "transformers")
        return Step("export", command, tools, {str(self.folder): self.revision})


def _sampled(paths: list[Path]) -> str:
    """Fine-tunes of one model have files of one size, and an image may give them one date."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with suppress(OSError), path.open("rb") as file:  # whoever loads it says what is wrong
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:8]
