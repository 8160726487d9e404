"""A query and its documents to a reranker, a batch at a time.

Each batch is placed anew once the one before has ended. So a request of any size has one batch
in a replica's queue, and other callers' requests are served between its batches.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from headrace.core.contracts import rerankers
from headrace.core.contracts.encoders import MAX_BATCH_SIZE
from headrace.core.contracts.rerankers import INDEX, SCORE, RerankRequest
from headrace.core.requests import CHARS_PER_TOKEN
from headrace.scheduler.fleet.replica import HostedModel
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.operation import Operation, Reader
from headrace.scheduler.pipeline.operations import encoding
from headrace.scheduler.pipeline.operations.encoding import Outputs
from headrace.scheduler.policy import needs
from headrace.scheduler.upstreams.calls import Sink, malformed
from headrace.scheduler.upstreams.openai.calls import RERANK, OpenAiCall
from headrace.scheduler.upstreams.openai.replies import Json
from headrace.scheduler.upstreams.triton import wire

_MAX_BATCH_CHARS = 32_768


@dataclass(slots=True)
class Scored:
    scores: list[float]
    """In the documents' order."""
    tokens: int | None
    """None unless Triton has counted those of every batch."""


class RerankOperation(Operation[Scored]):
    """It has one piece, at its end."""

    def __init__(
        self, caller: Caller, model: str, request: RerankRequest, *, truncates: bool = False
    ) -> None:
        self.model = model
        self._truncates = truncates
        self._caller = caller
        self._request = request
        self._scored = Scored([], 0)
        self._start = self._end = 0
        self.expected_tokens = _tokens(request)
        self.next_part()

    def next_part(self) -> bool:
        request, self._start = self._request, self._end
        if self._start == len(request.documents):
            return False
        chars = 0
        for document in request.documents[self._start : self._start + MAX_BATCH_SIZE]:
            chars += len(request.query) + len(document)
            if chars > _MAX_BATCH_CHARS and self._end > self._start:
                break
            self._end += 1
        documents = request.documents[self._start : self._end]
        self._batch = replace(request, documents=documents, top_n=None)
        wanted = encoding.needs_of(request.options)
        if self.origin:  # another build's scores, or another kind of server's, may not compare
            wanted |= self.origin.weights or needs.OPENAI
        self.job = self._caller.job(_tokens(self._batch), wanted, streams=False)
        return True

    def start(self, host: HostedModel, sink: Sink) -> Reader[Scored]:
        batch, checker = self._batch, _Checker(len(self._batch.documents))
        reader = encoding.BatchReader(checker.outputs, _tokens(batch), self._gather)
        if host.speaks_openai:
            body = {"model": host.name, "query": batch.query, "documents": batch.documents}
            body |= encoding.openai_fields(host, batch.options, truncates=self._truncates)
            reader.call = OpenAiCall(host.openai, RERANK, body, sink, checker.read_json)
        else:
            inputs, check = rerankers.write_request(batch), checker.read_tensors
            reader.call = encoding.infer(host, self._caller, inputs, self._start, sink, check)
        return reader

    def _gather(self, outputs: Outputs) -> list[Scored]:
        scored, tokens = self._scored, encoding.counted_tokens(outputs)
        scored.scores += outputs[SCORE.name].values
        scored.tokens = scored.tokens + tokens if tokens and scored.tokens is not None else None
        return [scored] if self._end == len(self._request.documents) else []


def _tokens(request: RerankRequest) -> int:
    chars = len(request.query) * len(request.documents) + sum(map(len, request.documents))
    return 1 + chars // CHARS_PER_TOKEN


class _Checker:
    def __init__(self, count: int) -> None:
        self.outputs: Outputs = {}
        self._count = count

    def read_tensors(self, response: wire.Message) -> None:
        self.outputs.update(wire.read_outputs(response))
        self._keep(self.outputs.pop(INDEX.name).values, self.outputs[SCORE.name].values)

    def read_json(self, reply: Json) -> None:
        results = reply["results"]
        self._keep([each["index"] for each in results], [each[SCORE.name] for each in results])

    def _keep(self, indexes: Sequence[int], scores: Sequence[float]) -> None:
        if sorted(indexes) != list(range(self._count)) or len(scores) != self._count:
            raise malformed("it does not score each document once")
        if not math.hypot(*scores) < encoding.MAX_FLOAT32:  # NaN fails too
            raise malformed("its scores are not finite numbers")
        ordered = sorted(zip(indexes, scores, strict=True))
        self.outputs[SCORE.name] = SCORE.of(*(float(score) for _, score in ordered))
