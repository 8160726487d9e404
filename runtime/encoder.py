"""A sentence encoder on onnxruntime: texts in, unit vectors out."""

import itertools
import os
from collections.abc import Sequence

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from headrace.core.checkpoint import read_settings
from headrace.core.config.schema import Encoder
from headrace.core.errors import InvalidRequest
from headrace.core.hub import fetch_encoder
from headrace.core.text.tokenizer import Tokenizer

Vectors = NDArray[np.float32]

_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")
_MAX_RUN_TEXTS = 64


class SentenceEncoder:
    def __init__(self, settings: Encoder) -> None:
        folder = fetch_encoder(settings)
        self._pooling = settings.pooling
        self._tokenizer = Tokenizer(folder)
        self.max_tokens: int = min(
            read_settings(folder / "config.json").get("max_position_embeddings", 512),
            read_settings(folder / "tokenizer_config.json").get("model_max_length", 1 << 30),
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "0"))
        # Spinning between requests would take a core from the LLMs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers = [each for each in _PROVIDERS if each in onnxruntime.get_available_providers()]
        self._session = onnxruntime.InferenceSession(folder / settings.file, options, providers)
        self._input_names = [each.name for each in self._session.get_inputs()]

    def tokenize_whole(self, texts: Sequence[str]) -> list[list[int]]:
        """For embedding, which stands for all of a text or none of it."""
        longest = max(map(len, texts))
        if longest > self.max_tokens * self._tokenizer.longest_token_chars:
            raise self._too_long(f"{longest} characters")
        rows = self._tokenizer.encode_all(texts, framed=True)
        if (longest := max(map(len, rows))) > self.max_tokens:
            raise self._too_long(f"{longest} tokens")
        return rows

    def tokenize_starts(self, texts: Sequence[str]) -> list[list[int]]:
        """As much of each text as the encoder takes, with its closing token."""
        rows = self._tokenizer.encode_all(texts, framed=True)
        return [row[:-1][: self.max_tokens - 1] + row[-1:] for row in rows]

    def embed(self, rows: Sequence[list[int]]) -> Vectors:
        """Texts of similar length run together, so that a long one does not pad the others."""
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        runs = []
        for _, indexes in itertools.groupby(order, key=lambda index: len(rows[index]).bit_length()):
            alike = [rows[index] for index in indexes]
            for start in range(0, len(alike), _MAX_RUN_TEXTS):
                runs.append(self._run(alike[start : start + _MAX_RUN_TEXTS]))
        return np.concatenate(runs)[np.argsort(order)]

    def _run(self, rows: list[list[int]]) -> Vectors:
        width = max(map(len, rows))
        ids = np.array([row + [0] * (width - len(row)) for row in rows], np.int64)
        mask = (np.arange(width) < np.array([[len(row)] for row in rows])).astype(np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        states = self._session.run(None, {name: feeds[name] for name in self._input_names})[0]
        pooled = states[:, 0] if self._pooling == "first" else (states * mask[..., None]).sum(1)
        unit: Vectors = (pooled / np.linalg.norm(pooled, axis=1, keepdims=True)).astype(np.float32)
        return unit

    def _too_long(self, size: str) -> InvalidRequest:
        return InvalidRequest(
            f"text_input is too long: it has {size}, and the model takes {self.max_tokens} tokens"
        )
