"""A reranker's contract: a query and documents in, and out their indexes and scores, best first."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.core.contracts.encoders import (
    COMMON_OPTIONS,
    INPUT_TOKENS,
    MAX_TEXTS,
    NO_OPTIONS,
    Options,
)
from headrace.core.contracts.tensors import Inputs, Specs, Tensor, TensorSpec, decode_text
from headrace.core.errors import InvalidRequest, PromptTooLong

MAX_QUERY_CHARS = 32_768
"""The query is read again with each document."""

_SCORE_TOLERANCE = 0.1

QUERY = TensorSpec("query", "BYTES", optional=False)
DOCUMENTS = TensorSpec("documents", "BYTES", (-1,), optional=False)
TOP_N = TensorSpec("top_n", "INT32")
INPUTS = Specs(QUERY, DOCUMENTS, TOP_N, *COMMON_OPTIONS, TensorSpec("max_tokens_per_doc", "INT32"))

INDEX = TensorSpec("index", "INT32", (-1,))
SCORE = TensorSpec("relevance_score", "FP32", (-1,))
OUTPUTS = Specs(INDEX, SCORE, INPUT_TOKENS)


@dataclass(frozen=True, slots=True)
class RerankRequest:
    query: str
    documents: Sequence[str]
    top_n: int | None = None
    """None or 0 asks for all."""
    options: Options = NO_OPTIONS

    def __post_init__(self) -> None:
        if not self.query:
            raise InvalidRequest("query is empty")
        if len(self.query) > MAX_QUERY_CHARS:
            raise PromptTooLong(f"query is too long: the limit is {MAX_QUERY_CHARS} characters")
        if not 1 <= (count := len(self.documents)) <= MAX_TEXTS:
            raise InvalidRequest(f"documents has {count} texts; send 1 to {MAX_TEXTS}")

    def best(self, scores: Sequence[float]) -> list[int]:
        """The indexes to answer with. Of documents that tie, the earlier comes first."""
        order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        return order[: self.top_n or None]


def read_request(tensors: Sequence[Tensor]) -> RerankRequest:
    inputs = Inputs(tensors, INPUTS)
    return RerankRequest(
        decode_text(QUERY.name, inputs.one(QUERY.name)),
        [decode_text(DOCUMENTS.name, each) for each in inputs.all(DOCUMENTS.name)],
        inputs.at_least(TOP_N.name, 0),
        Options.read(inputs),
    )


def write_request(request: RerankRequest) -> list[Tensor]:
    return [
        QUERY.of(request.query.encode()),
        DOCUMENTS.of(*(each.encode() for each in request.documents)),
        *([TOP_N.of(request.top_n)] if request.top_n else []),
        *request.options.tensors(INPUTS),
    ]


def write_ranking(
    request: RerankRequest, scores: Sequence[float], tokens: int | None
) -> list[Tensor]:
    """`scores` are in the documents' order."""
    best = request.best(scores)
    counts = [INPUT_TOKENS.of(tokens)] if tokens else []
    return [INDEX.of(*best), SCORE.of(*(scores[at] for at in best)), *counts]


def scores_agree(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether they differ by no more than rounding would, as a share of the first ones' range."""
    allowed = _SCORE_TOLERANCE * (max(one) - min(one))
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(abs(a - b) <= allowed for a, b in pairs)
