"""What a model predicted on a set of texts. A baseline's scores can be saved and used again."""

import io
import zipfile
from dataclasses import dataclass, fields
from importlib import resources
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from headrace.builders.tables import read_texts
from headrace.core.errors import ConfigError, SetupError
from headrace.core.files import replace_file
from headrace.core.text.codec import TextCodec

OWN_TEXTS = Path(str(resources.files(__package__) / "texts.txt"))
TOP_TOKENS = 128
MAX_TOKENS = 1 << 18

_FORMAT = 1
_WINDOW_TOKENS = 512

Windows = list[list[int]]
Array = NDArray[Any]


def read_windows(path: Path, codec: TextCodec) -> Windows:
    """The file's texts as tokens. A long text is scored in several windows."""
    size = min(_WINDOW_TOKENS, codec.context_tokens)
    windows: Windows = []
    total = 0
    for text in read_texts(path):
        hopeless = len(text) > MAX_TOKENS * codec.tokenizer.longest_token_chars
        tokens = [] if hopeless else codec.tokenizer.encode(text, framed=True)
        if hopeless or (total := total + len(tokens)) > MAX_TOKENS:
            raise ConfigError(f"{path}: it has more than {MAX_TOKENS} tokens; use a sample")
        windows += [tokens[start : start + size] for start in range(0, len(tokens) - 1, size)]
    if not windows:
        raise ConfigError(f"{path}: no text has two tokens, so there is nothing to predict")
    return windows


@dataclass(slots=True)
class Scores:
    """One entry for each token that follows another in its window, unless noted."""

    tokens: Array
    """All the windows, joined."""
    lengths: Array
    """Of each window."""
    surprise: Array
    """Minus the log probability of the true token."""
    top_ids: Array
    top_logprobs: Array
    divergence: Array | None = None
    """KL from the baseline, over its likeliest tokens and all the rest as one."""
    grammar_digest: Array | None = None
    corrections: Array | None = None
    """One for each sentence of the grammar set."""

    @property
    def windows(self) -> Windows:
        return [each.tolist() for each in np.split(self.tokens, self.lengths.cumsum()[:-1])]

    def by_window(self, values: Array) -> Array:
        starts = (self.lengths - 1).cumsum() - (self.lengths - 1)
        return np.add.reduceat(values.astype(float), starts)

    def save(self, path: Path) -> None:
        arrays = {each.name: getattr(self, each.name) for each in fields(self)}
        content = io.BytesIO()
        np.savez(content, format=_FORMAT, **{k: v for k, v in arrays.items() if v is not None})
        replace_file(path, content.getvalue())

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with np.load(path) as saved:
                arrays = dict(saved)
            if arrays.pop("format") == _FORMAT:
                return cls(**arrays)
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            pass
        raise SetupError(f"{path} does not hold scores from this `headrace eval --save`")
