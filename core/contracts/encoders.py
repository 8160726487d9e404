"""The contracts of the classifier and of embedders: a batch of texts in, a row for each out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from headrace.core.contracts.tensors import Inputs, Specs, Tensor, TensorSpec, decode_text
from headrace.core.contracts.text import TEXT_INPUT, read_text
from headrace.core.errors import InvalidRequest

MAX_BATCH_SIZE = 64
MAX_TEXTS = 32 * MAX_BATCH_SIZE
"""In a request that the gateway splits into batches."""

FIRST_INDEX = "first_index"
"""A request's parameter: where its batch starts among the client's texts, for errors to say."""

COMMON_OPTIONS = (
    TensorSpec("truncate", "BOOL"),
    TensorSpec("truncate_prompt_tokens", "INT32"),
    TensorSpec("prompt_name", "BYTES"),
)
"""Rerankers take them too."""
OPTIONS = Specs(*COMMON_OPTIONS, TensorSpec("dimensions", "INT32"))

INPUTS = Specs(TEXT_INPUT)
EMBEDDER_INPUTS = Specs(TEXT_INPUT, *OPTIONS.values())
INTENT = TensorSpec("intent", "BYTES", optional=False)
CONFIDENCE = TensorSpec("confidence", "FP32")
EMBEDDING = TensorSpec("embedding", "FP32", (-1,))
INPUT_TOKENS = TensorSpec("num_input_tokens", "INT32")
CLASSIFIER_OUTPUTS = Specs(INTENT, CONFIDENCE)
EMBEDDER_OUTPUTS = Specs(EMBEDDING, INPUT_TOKENS)


@dataclass(frozen=True, slots=True)
class Options:
    """What a request to an embedder or a reranker may choose. Each is an input of its name."""

    truncate: bool | None = None
    truncate_prompt_tokens: int | None = None
    """As in vLLM: the length to cut to, or -1 for the model's."""
    prompt_name: str | None = None
    dimensions: int | None = None
    max_tokens_per_doc: int | None = None

    def __post_init__(self) -> None:
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequest(
                "truncate_prompt_tokens is 0; give a length, or -1 for the model's"
            )

    @classmethod
    def read(cls, inputs: Inputs) -> Self:
        name = inputs.one("prompt_name")
        return cls(
            truncate=inputs.one("truncate"),
            truncate_prompt_tokens=inputs.at_least("truncate_prompt_tokens", -1),
            prompt_name=None if name is None else decode_text("prompt_name", name),
            dimensions=inputs.at_least("dimensions", 1),
            max_tokens_per_doc=inputs.at_least("max_tokens_per_doc", 1),
        )

    @property
    def truncates(self) -> bool:
        return bool(self.truncate) or self.truncate_prompt_tokens is not None

    @property
    def given(self) -> dict[str, Any]:
        values = ((name, getattr(self, name)) for name in self.__slots__)
        return {name: value for name, value in values if value is not None}

    def or_else(self, truncate: bool) -> Self:
        """With the config's choice, unless the request has made one."""
        return replace(self, truncate=truncate) if self.truncate is None else self

    def tensors(self, specs: Specs, rows: int = 1) -> list[Tensor]:
        """Triton wants as many rows of each input as a batch has."""
        values = {key: x.encode() if isinstance(x, str) else x for key, x in self.given.items()}
        return [
            Tensor(key, specs[key].datatype, (rows, 1), [x] * rows) for key, x in values.items()
        ]


NO_OPTIONS = Options()


def read_texts(tensors: Sequence[Tensor]) -> list[str]:
    """The texts of a request, whose shape is [texts, 1], or [1] for one."""
    if [tensor.name for tensor in tensors] != [TEXT_INPUT.name]:
        raise InvalidRequest("this model takes one input, text_input")
    tensor = tensors[0]
    if tensor.datatype != "BYTES" or tensor.shape[1:] != (1,):
        TEXT_INPUT.check(tensor)
    if not 1 <= len(tensor.values) <= MAX_BATCH_SIZE:
        count = len(tensor.values)
        raise InvalidRequest(f"text_input has {count} texts; send 1 to {MAX_BATCH_SIZE}")
    return [read_text(value) for value in tensor.values]


def read_embedding(tensors: Sequence[Tensor]) -> tuple[list[str], Options]:
    """An option has one value for the request, given once or in every row."""
    texts = [each for each in tensors if each.name == TEXT_INPUT.name]
    if len(texts) != 1:
        raise InvalidRequest("give the input text_input, once")
    if len(tensors) == 1:
        return read_texts(texts), NO_OPTIONS
    others = (_one_row(each) for each in tensors if each.name != TEXT_INPUT.name)
    return read_texts(texts), Options.read(Inputs(others, OPTIONS))


def write_texts(texts: Sequence[str]) -> Tensor:
    return Tensor(TEXT_INPUT.name, "BYTES", (len(texts), 1), [text.encode() for text in texts])


def _one_row(tensor: Tensor) -> Tensor:
    if tensor.name not in OPTIONS or tensor.shape[1:] != (1,) or not tensor.values:
        return tensor
    if len(set(tensor.values)) > 1:
        raise InvalidRequest(f"{tensor.name} must be the same for all the texts of a request")
    return Tensor(tensor.name, tensor.datatype, (1, 1), tensor.values[:1])
