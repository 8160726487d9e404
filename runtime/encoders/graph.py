"""An encoder's transformer, as an ONNX graph on onnxruntime."""

import itertools
import os
from collections.abc import Iterator, Sequence

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from headrace.core.errors import SetupError
from headrace.runtime.encoders.description import Description
from headrace.runtime.encoders.tokenizing import Row

Vectors = NDArray[np.float32]

_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")
_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_STATES = ("last_hidden_state", "token_embeddings")
_MAX_RUN_TEXTS = 64
_MAX_RUN_TOKENS = 16_384  # attention takes memory by the square of a row's length


class Graph:
    def __init__(self, model: Description, file: str) -> None:
        self._model = model
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "0"))
        # Spinning between requests would take a core from the LLMs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers = [each for each in _PROVIDERS if each in onnxruntime.get_available_providers()]
        self._session = onnxruntime.InferenceSession(model.folder / file, options, providers)
        self._input_names = [each.name for each in self._session.get_inputs()]
        outputs = [each.name for each in self._session.get_outputs()]
        self._output = next((each for each in outputs if each in _STATES), outputs[0])
        if model.gives_logits:
            self._output = "logits" if "logits" in outputs else outputs[0]
        self._check(f"{file} of {model.source}")

    def run(self, rows: Sequence[Row]) -> Iterator[tuple[int, Vectors]]:
        """Each row's index, with its logits or its tokens' states, in no order.

        Texts of similar length run together, so that a long one does not pad the others.
        """
        order = sorted(range(len(rows)), key=lambda index: len(rows[index].ids))
        for bits, group in itertools.groupby(order, key=lambda at: len(rows[at].ids).bit_length()):
            alike, step = list(group), max(1, min(_MAX_RUN_TEXTS, _MAX_RUN_TOKENS >> bits))
            for start in range(0, len(alike), step):
                indexes = alike[start : start + step]
                outputs = self._run([rows[index] for index in indexes])
                for index, output in zip(indexes, outputs, strict=True):
                    length = None if self._model.gives_logits else len(rows[index].ids)
                    yield index, output[:length]

    def _run(self, rows: list[Row]) -> Vectors:
        shape = len(rows), max(len(row.ids) for row in rows)
        ids = np.full(shape, self._model.pad_id, np.int64)
        mask, types = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for index, row in enumerate(rows):
            filled = index, slice(len(row.ids))
            ids[filled], mask[filled], types[filled] = row.ids, 1, row.types
        positions = np.arange(shape[1]) * mask
        feeds = dict(zip(_INPUTS, (ids, mask, types, positions), strict=True))
        wanted = {name: feeds[name] for name in self._input_names}
        output: Vectors = self._session.run([self._output], wanted)[0]
        return output.astype(np.float32, copy=False)

    def _check(self, name: str) -> None:
        """A graph may have been exported for another task than its folder's files say."""
        if others := set(self._input_names) - set(_INPUTS):
            raise SetupError(f"{name} takes the input {min(others)}, which is not supported")
        if "attention_mask" not in self._input_names:
            raise SetupError(f"{name} takes no attention_mask, so padding would change its answers")
        shape, config = self._run([Row([0] * 3, [0] * 3)]).shape[1:], self._model.config
        if self._model.gives_logits:
            fits, wanted = len(shape) == 1, "logits"
        else:
            fits = len(shape) == 2 and shape[1] == config.get("hidden_size", shape[1])
            wanted = "a state for each token"
        if not fits:
            raise SetupError(
                f"{name} gives {self._output} of the shape {list(shape)}, not {wanted}"
            )
