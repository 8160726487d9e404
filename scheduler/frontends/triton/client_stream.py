"""One client's ModelStreamInfer call, on which many requests run at once."""

import asyncio
from collections.abc import Callable
from typing import Any

from tritonclient.grpc import service_pb2

from headrace.core.errors import Code, RequestError
from headrace.scheduler.frontends.service import Service
from headrace.scheduler.frontends.triton.inference import Inference
from headrace.scheduler.frontends.triton.responses import error_response
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.outcome import Outcome
from headrace.scheduler.pipeline.scope import RequestScope
from headrace.scheduler.transport.outbox import Outbox
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.wire import Message

_LAST_WORD_S = 1.0  # for a client to end an idle stream itself, before a drain does


class ClientStream:
    """Owns the stream's open requests. A transport feeds it messages, and writes out its outbox."""

    def __init__(
        self, service: Service, new_caller: Callable[[], Caller], *, ends_on_error: bool
    ) -> None:
        """`new_caller` checks the key anew for each request, and raises if that fails."""
        self.outbox = Outbox()
        self._service = service
        self._new_caller = new_caller
        self._ends_on_error = ends_on_error
        self._open: set[_Request] = set()
        self._open_bytes = 0
        self._has_more = True
        service.on_close.add(self._close_if_done)

    def received(self, raw: bytes) -> bool:
        """Says whether the request is under way."""
        pipeline, request = self._service.pipeline, service_pb2.ModelInferRequest()
        try:
            caller = self._new_caller()
        except RequestError as error:
            self.outbox.close(error)
            return False
        try:
            request = wire.parse_request(raw)
            self._require_room()
        except RequestError as error:
            pipeline.refuse(request.model_name, caller, error)
            self._fail(request, error)
            return False
        inference = Inference(pipeline, caller, request, raw, unary=False)
        self._open.add(listener := _Request(self, inference, len(raw)))
        self._open_bytes += len(raw)
        scope = pipeline.serve(request.model_name, caller, inference.read, listener)
        if scope.is_open:
            listener.scope = scope
            self.outbox.add_source(scope)
        return scope.is_open

    def no_more(self) -> None:
        self._has_more = False
        self._close_if_done()

    def cancel(self) -> None:
        """The call has ended, in any way."""
        self.outbox.close()
        self._service.on_close.discard(self._close_if_done)
        for each in list(self._open):
            if each.scope:
                each.scope.cancel()

    def finish(self, request: "_Request", error: RequestError | None) -> None:
        self._open.remove(request)
        self._open_bytes -= request.size
        if request.scope:
            self.outbox.remove_source(request.scope)
            request.scope = None
        if error:
            self._fail(request.inference.request, error)
        self._close_if_done()

    def _require_room(self) -> None:
        if self._service.closed:
            raise _shutting_down()
        settings = self._service.pipeline.config.gateway
        most, most_mb = settings.max_requests_per_stream, settings.max_message_mb
        if len(self._open) >= most or self._open_bytes >= most_mb << 20:
            raise RequestError(
                Code.RESOURCE_EXHAUSTED,
                f"a stream may have {most} requests open, of {most_mb} MB in all; "
                "wait for some to end, or open another",
            )

    def _fail(self, request: Message, error: RequestError) -> None:
        if self._ends_on_error:
            self.outbox.close(error)
        else:
            self.outbox.put([error_response(request, error)])

    def _close_if_done(self) -> None:
        if self._open:
            return
        if not self._has_more:
            self.outbox.close()
        elif self._service.closed:
            asyncio.get_running_loop().call_later(_LAST_WORD_S, self.outbox.close, _shutting_down())


class _Request:
    """The listener of one request on the stream."""

    __slots__ = ("_stream", "inference", "scope", "size")

    def __init__(self, stream: ClientStream, inference: Inference, size: int) -> None:
        self.inference = inference
        self.size = size
        self.scope: RequestScope[Any] | None = None
        self._stream = stream

    def send(self, pieces: list[Any]) -> None:
        self._stream.outbox.put(self.inference.write(pieces))

    def end(self, outcome: Outcome) -> None:
        self._stream.finish(self, outcome.error)


def _shutting_down() -> RequestError:
    return RequestError(Code.UNAVAILABLE, "this gateway is shutting down")
