"""The classifier and the embedder. Triton batches their requests, and each batch runs at once."""

import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

from headrace.core.config.schema import Classifier, Encoder
from headrace.core.contracts.encoders import CONFIDENCE, EMBEDDING, INTENT, read_texts
from headrace.core.contracts.tensors import Tensor, TensorSpec
from headrace.core.errors import RequestError, SetupError
from headrace.runtime.classifier import IntentClassifier, Verdict, fit_examples
from headrace.runtime.encoder import SentenceEncoder, Vectors
from headrace.runtime.settings import EXAMPLES_FILE, TrainedHead
from headrace.runtime.triton import backend


class ClassifierModel:
    def initialize(self, arguments: backend.Arguments) -> None:
        settings = backend.locate(backend.read_settings(Classifier, arguments), arguments)
        if settings.default_intent is None:
            raise SetupError("config.pbtxt lacks the parameter default_intent")
        encoder = SentenceEncoder(settings)
        if settings.head:
            head = TrainedHead.read(backend.own_path(settings.head, arguments))
        else:
            examples = json.loads(backend.own_path(EXAMPLES_FILE, arguments).read_bytes())
            head = fit_examples(encoder, examples)
        self._classifier = IntentClassifier(
            encoder, head, settings.default_intent, settings.threshold
        )

    def execute(self, requests: list[backend.Request]) -> list[backend.Response]:
        return _answer_together(requests, list, self._classifier.classify, self._write)

    @staticmethod
    def _write(verdicts: list[Verdict]) -> list[Tensor]:
        return [
            _rows(INTENT, len(verdicts), [each.intent.encode() for each in verdicts]),
            _rows(CONFIDENCE, len(verdicts), [each.confidence for each in verdicts]),
        ]


class EmbedderModel:
    def initialize(self, arguments: backend.Arguments) -> None:
        settings = backend.locate(backend.read_settings(Encoder, arguments), arguments)
        self._encoder = SentenceEncoder(settings)

    def execute(self, requests: list[backend.Request]) -> list[backend.Response]:
        encoder = self._encoder
        return _answer_together(requests, encoder.tokenize_whole, encoder.embed, self._write)

    @staticmethod
    def _write(vectors: Vectors) -> list[Tensor]:
        return [_rows(EMBEDDING, len(vectors), vectors.ravel().tolist())]


def _rows(spec: TensorSpec, count: int, values: Sequence[Any]) -> Tensor:
    return Tensor(spec.name, spec.datatype, (count, len(values) // count), values)


def _answer_together(
    requests: list[backend.Request],
    prepare: Callable[[list[str]], list[Any]],
    compute: Callable[[list[Any]], Any],
    write: Callable[[Any], list[Tensor]],
) -> list[backend.Response]:
    """Compute the rows of all good requests in one call. A bad request fails alone."""
    responses = {}
    rows = {}
    for index, request in enumerate(requests):
        try:
            rows[index] = prepare(read_texts(backend.from_triton(request.inputs())))
        except RequestError as error:
            responses[index] = backend.error_response(error)
    results = compute(list(itertools.chain(*rows.values()))) if rows else []
    start = 0
    for index, own in rows.items():
        responses[index] = backend.response(write(results[start : start + len(own)]))
        start += len(own)
    return [responses[index] for index in range(len(requests))]
