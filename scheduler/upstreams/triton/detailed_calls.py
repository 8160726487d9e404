"""A call for token ids that also gives their log probabilities, or takes several requests."""

import re
from collections.abc import Callable, Iterable

from headrace.core.contracts import logprobs
from headrace.core.contracts.tensors import Tensor
from headrace.core.errors import InvalidRequest
from headrace.core.requests import Logprob, TokenRequest, Tokens
from headrace.scheduler.policy.retries import Failure, Fault
from headrace.scheduler.transport.channel import Channel
from headrace.scheduler.upstreams.calls import Sink, malformed
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.calls import TokenCall

# TensorRT-LLM passes its compiler's complaint on as an internal error.
_OF_A_GRAMMAR = re.compile(r"xgrammar|(json_schema|regex)_converter|grammar_parser|llguidance")


class DetailedTokenCall(TokenCall):
    __slots__ = (
        "_is_paused",
        "_next_request",
        "_request",
        "_target",
        "logprobs",
        "prompt_logprobs",
    )

    def __init__(
        self,
        channel: Channel,
        model: str,
        request: TokenRequest,
        deadline_s: float,
        sink: Sink,
        id_limit: int,
        version: str,
        next_request: Callable[[], TokenRequest | None],
    ) -> None:
        """`next_request` is asked whenever one has been answered, as for a schema that holds only
        once the model has reasoned."""
        self.logprobs: list[Iterable[Logprob]] = []
        """For each piece, until the reader takes them."""
        self.prompt_logprobs: Iterable[Logprob] | None = None
        self._request = request
        self._next_request = next_request
        self._target = channel, model, version, deadline_s
        self._is_paused = False
        super().__init__(channel, model, request, deadline_s, sink, id_limit, version)

    def pause(self) -> None:
        self._is_paused = True
        super().pause()

    def resume(self) -> None:
        self._is_paused = False
        super().resume()

    def _read(self, message: bytes, pieces: list[Tokens]) -> None:
        try:
            super()._read(message, pieces)
        except Failure:
            if self._request.guide and _OF_A_GRAMMAR.search(wire.streamed_error(message)):
                refusal = InvalidRequest(
                    "the model's runtime cannot compile this schema or grammar"
                )
                refusal.param = "response_format"
                raise Failure(Fault.REFUSED, refusal) from None
            raise

    def _note(self, message: bytes, response: wire.Message, found: Tokens, is_final: bool) -> None:
        request = self._request
        if request.logprobs is None and request.prompt_logprobs is None:
            super()._note(message, response, found, is_final)
            return
        outputs = _views(response)
        if request.prompt_logprobs is not None and self.prompt_logprobs is None:
            rows = logprobs.prompt_rows(outputs)
            self.prompt_logprobs = self._checked(rows, len(request.prompt) - 1)
        if request.logprobs is not None and found:
            self.logprobs.append(self._checked(logprobs.answer_rows(outputs), len(found)))

    def _checked(self, rows: logprobs.Rows, count: int) -> logprobs.Rows:
        if not rows.covers(count, self._id_limit):
            raise malformed("its log probabilities do not fit its tokens")
        return rows

    def _end(self, failure: Failure | None) -> None:
        if failure or not self._sink or (request := self._next_request()) is None:
            super()._end(failure)
            return
        self._request, self._is_whole = request, False
        channel, model, version, deadline_s = self._target
        self._send(channel, model, request, deadline_s, version)
        if self._is_paused:
            self.pause()


def _views(response: wire.Message) -> dict[str, Tensor]:
    """The outputs, with nothing unpacked yet: a long prompt's hold a million numbers."""
    views = {}
    for header, data in zip(response.outputs[:], response.raw_output_contents[:], strict=True):
        if header.datatype in ("FP32", "INT32"):
            values = memoryview(data).cast("f" if header.datatype == "FP32" else "i")
            views[header.name] = Tensor(header.name, header.datatype, tuple(header.shape), values)
    return views
