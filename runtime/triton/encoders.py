"""The classifier, embedders and rerankers. All the texts of a batch of requests run at once."""

import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

from headrace.core.config.models import Classifier, CrossEncoder, EmbeddingModel
from headrace.core.contracts import encoders, rerankers
from headrace.core.contracts.tensors import Tensor, TensorSpec
from headrace.core.errors import RequestError, SetupError
from headrace.runtime.classifier import Verdict, load_classifier
from headrace.runtime.encoders.embedder import SentenceEncoder
from headrace.runtime.encoders.graph import Vectors
from headrace.runtime.encoders.reranker import PairScorer
from headrace.runtime.settings import EXAMPLES_FILE
from headrace.runtime.triton import backend

Prepared = tuple[list[Any], Callable[[Any], list[Tensor]]]
"""A request's rows, and how to write their results as its outputs."""


class ClassifierModel:
    def initialize(self, arguments: backend.Arguments) -> None:
        settings = backend.locate(backend.read_settings(Classifier, arguments), arguments)
        if (default_intent := settings.default_intent) is None:
            raise SetupError("config.pbtxt lacks the parameter default_intent")
        examples = {}
        if settings.head:
            head = str(backend.own_path(settings.head, arguments))
            settings = settings.model_copy(update={"head": head})
        else:
            examples = json.loads(backend.own_path(EXAMPLES_FILE, arguments).read_bytes())
        self._classifier = load_classifier(settings, examples, default_intent)

    def execute(self, requests: list[backend.Request]) -> list[backend.Response]:
        return _answer_together(requests, self._prepare, self._classifier.classify)

    @staticmethod
    def _prepare(request: backend.Request) -> Prepared:
        def write(verdicts: list[Verdict]) -> list[Tensor]:
            return [
                _rows(encoders.INTENT, len(verdicts), [each.intent.encode() for each in verdicts]),
                _rows(encoders.CONFIDENCE, len(verdicts), [each.confidence for each in verdicts]),
            ]

        return encoders.read_texts(backend.from_triton(request.inputs())), write


class EmbedderModel:
    def initialize(self, arguments: backend.Arguments) -> None:
        settings = backend.locate(backend.read_settings(EmbeddingModel, arguments), arguments)
        self._encoder = SentenceEncoder(settings)

    def execute(self, requests: list[backend.Request]) -> list[backend.Response]:
        return _answer_together(requests, self._prepare, self._encoder.run)

    def _prepare(self, request: backend.Request) -> Prepared:
        texts, options = encoders.read_embedding(backend.from_triton(request.inputs()))
        rows = self._encoder.tokenize(texts, options, _first_index(request))

        def write(vectors: Vectors) -> list[Tensor]:
            values = self._encoder.shortened(vectors, options.dimensions).ravel().tolist()
            return [
                _rows(encoders.EMBEDDING, len(rows), values),
                _rows(encoders.INPUT_TOKENS, len(rows), [len(row.ids) for row in rows]),
            ]

        return rows, write


class RerankerModel:
    def initialize(self, arguments: backend.Arguments) -> None:
        settings = backend.locate(backend.read_settings(CrossEncoder, arguments), arguments)
        self._scorer = PairScorer(settings)

    def execute(self, requests: list[backend.Request]) -> list[backend.Response]:
        return _answer_together(requests, self._prepare, self._scorer.run)

    def _prepare(self, request: backend.Request) -> Prepared:
        asked = rerankers.read_request(backend.from_triton(request.inputs()))
        first_index = _first_index(request)
        rows = self._scorer.tokenize(asked.query, asked.documents, asked.options, first_index)
        tokens = sum(len(row.ids) for row in rows)
        return rows, lambda scores: rerankers.write_ranking(asked, scores.tolist(), tokens)


def _first_index(request: backend.Request) -> int:
    given = json.loads(request.parameters()).get(encoders.FIRST_INDEX)
    return given if isinstance(given, int) else 0


def _rows(spec: TensorSpec, count: int, values: Sequence[Any]) -> Tensor:
    return Tensor(spec.name, spec.datatype, (count, len(values) // count), values)


def _answer_together(
    requests: list[backend.Request],
    prepare: Callable[[backend.Request], Prepared],
    compute: Callable[[list[Any]], Any],
) -> list[backend.Response]:
    """Compute the rows of all good requests in one call. A bad request fails alone."""
    responses = {}
    prepared = {}
    for index, request in enumerate(requests):
        try:
            prepared[index] = prepare(request)
        except RequestError as error:
            responses[index] = backend.error_response(error)
    all_rows = list(itertools.chain.from_iterable(rows for rows, _ in prepared.values()))
    results, start = compute(all_rows) if all_rows else [], 0
    for index, (rows, write) in prepared.items():
        responses[index] = backend.response(write(results[start : start + len(rows)]))
        start += len(rows)
    return [responses[index] for index in range(len(requests))]
