"""Log probabilities in the token contract. NVIDIA's model has those of the chosen tokens alone.

Each response has those of its own tokens. The first also has the prompt's.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace.core.contracts.tensors import Inputs, Tensor, TensorSpec
from headrace.core.errors import InvalidRequest
from headrace.core.requests import MAX_TOP_LOGPROBS, Logprob, TokenRequest


class Table(NamedTuple):
    """Flat lists or arrays, since a long prompt has too many tokens to make an object of each."""

    values: Any
    top_ids: Any
    top_values: Any


class _Names(NamedTuple):
    flag: str
    top: str
    values: str
    top_ids: str
    top_values: str


_ANSWER = _Names(
    "return_log_probs", "num_top_log_probs", "output_log_probs", "top_ids", "top_log_probs"
)
_PROMPT = _Names(
    "return_prompt_log_probs",
    "num_prompt_top_log_probs",
    "prompt_log_probs",
    "prompt_top_ids",
    "prompt_top_log_probs",
)

OWN_INPUTS = (
    TensorSpec(_ANSWER.top, "INT32"),
    TensorSpec(_PROMPT.flag, "BOOL"),
    TensorSpec(_PROMPT.top, "INT32"),
)
OUTPUTS = (TensorSpec(_ANSWER.values, "FP32", (-1, -1)), TensorSpec("cum_log_probs", "FP32", (-1,)))
OWN_OUTPUTS = (
    TensorSpec(_ANSWER.top_ids, "INT32", (-1, -1)),
    TensorSpec(_ANSWER.top_values, "FP32", (-1, -1)),
    TensorSpec(_PROMPT.values, "FP32", (-1, -1)),
    TensorSpec(_PROMPT.top_ids, "INT32", (-1, -1)),
    TensorSpec(_PROMPT.top_values, "FP32", (-1, -1)),
)


class Rows:
    """A response's log probabilities, each of which is read only when it is wanted."""

    __slots__ = ("_ids", "_top_values", "_values", "_width")

    def __init__(self, names: _Names, outputs: Mapping[str, Tensor]) -> None:
        self._values, self._ids, self._top_values = (
            outputs[name].values if name in outputs else ()
            for name in (names.values, names.top_ids, names.top_values)
        )
        self._width = outputs[names.top_ids].shape[-1] if self._ids else 0

    def __iter__(self) -> Iterator[Logprob]:
        for index, value in enumerate(self._values):
            row = slice(index * self._width, (index + 1) * self._width)
            yield Logprob(value, tuple(zip(self._ids[row], self._top_values[row], strict=True)))

    def covers(self, tokens: int, id_limit: int) -> bool:
        """Whether it has whole rows for so many tokens, and only ids that a model can have."""
        ids = np.asarray(self._ids)
        is_whole = len(self._ids) == len(self._top_values) == len(self._values) * self._width
        return (
            is_whole and len(self._values) >= tokens and bool(np.all((ids >= 0) & (ids < id_limit)))
        )


def write_request(request: TokenRequest) -> dict[str, int]:
    scalars: dict[str, int] = {}
    for names, count in _asked(request):
        scalars[names.flag] = True
        if count:
            scalars[names.top] = count
    return scalars


def output_names(request: TokenRequest) -> list[str]:
    outputs = []
    for names, count in _asked(request):
        outputs += [names.values, names.top_ids, names.top_values] if count else [names.values]
    return outputs


def read_request(inputs: Inputs) -> tuple[int | None, int | None]:
    """A request's `logprobs` and `prompt_logprobs`."""
    return _read_count(inputs, _ANSWER), _read_count(inputs, _PROMPT)


def write_answer(logprobs: Sequence[Logprob], total: float) -> list[Tensor]:
    """`total` is of the whole answer so far."""
    return [*_write(_ANSWER, table_of(logprobs)), Tensor("cum_log_probs", "FP32", (1, 1), [total])]


def write_prompt(table: Table) -> list[Tensor]:
    return _write(_PROMPT, table)


def table_of(logprobs: Sequence[Logprob]) -> Table:
    top = [pair for each in logprobs for pair in each.top]
    values = [each.value for each in logprobs]
    return Table(values, [token for token, _ in top], [value for _, value in top])


def answer_rows(outputs: Mapping[str, Tensor]) -> Rows:
    """With any padding."""
    return Rows(_ANSWER, outputs)


def prompt_rows(outputs: Mapping[str, Tensor]) -> Rows:
    return Rows(_PROMPT, outputs)


def _asked(request: TokenRequest) -> list[tuple[_Names, int]]:
    counts = ((_ANSWER, request.logprobs), (_PROMPT, request.prompt_logprobs))
    return [(names, count) for names, count in counts if count is not None]


def _read_count(inputs: Inputs, names: _Names) -> int | None:
    count: int = inputs.one(names.top, 0)
    if not 0 <= count <= MAX_TOP_LOGPROBS:
        raise InvalidRequest(f"{names.top} is {count}; it must be from 0 to {MAX_TOP_LOGPROBS}")
    if inputs.one(names.flag):
        return count
    if count:
        raise InvalidRequest(f"{names.top} needs {names.flag}")
    return None


def _write(names: _Names, table: Table) -> list[Tensor]:
    rows = len(table.values)
    tensors = [Tensor(names.values, "FP32", (1, 1, rows), table.values)]
    if len(table.top_ids):
        shape = (1, rows, len(table.top_ids) // rows)
        tensors.append(Tensor(names.top_ids, "INT32", shape, table.top_ids))
        tensors.append(Tensor(names.top_values, "FP32", shape, table.top_values))
    return tensors
