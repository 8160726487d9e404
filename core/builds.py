"""The part of a store that a gateway reads: the text files of each build's LLMs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from headrace.core.checkpoint import read_settings
from headrace.core.config.models import Checkpoint
from headrace.core.errors import SetupError, quote
from headrace.core.names import check_name, flat_name
from headrace.core.text.codec import TextCodec

MANIFEST = "manifest.json"
REPOSITORY = "repository"
"""The folder's name. Triton runs in its parent, from where a compiled engine's path starts."""
TEXT = "text"
"""Beside an LLM's model.py: its tokenizer, chat template and settings."""


@dataclass(frozen=True, slots=True)
class BuiltText:
    folder: Path
    context_tokens: int | None
    checkpoint: Checkpoint
    """What it was built from. Its revision is a commit, or a fingerprint of a folder."""

    @classmethod
    def read(cls, version: Path, model: str) -> Self:
        built = read_settings(version / MANIFEST).get("models", {}).get(model)
        if built is None:
            raise SetupError(f"{version} holds no build of {model}")
        checkpoint = Checkpoint(source=built["source"], revision=built["revision"])
        folder = version / REPOSITORY / flat_name(model) / "1" / TEXT
        return cls(folder, built.get("context_tokens"), checkpoint)

    def load(self) -> TextCodec:
        return TextCodec(self.folder, self.context_tokens)

    def is_of(self, wanted: Checkpoint) -> bool:
        built = self.checkpoint
        return built.source == wanted.source and wanted.revision in (None, built.revision)


def version_folder(store: Path, pool: str, version: str) -> Path:
    """`version` may be a replica's word, which must not lead out of the store."""
    try:
        return store / "pools" / pool / check_name(version)
    except ValueError:
        raise SetupError(f"no build can be named {quote(version)}") from None
