"""The responses that the gateway writes itself, in Triton's messages."""

import functools
from collections.abc import Iterable

from tritonclient.grpc import service_pb2

from headrace.core.contracts import text
from headrace.core.contracts.tensors import Tensor
from headrace.core.errors import Overloaded, RequestError
from headrace.core.intents import Route
from headrace.core.requests import Finish, TextEvent
from headrace.scheduler.pipeline.operations.text import TextOperation
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.wire import Message

VERSION = "1"
"""The one version of every name that the gateway answers for itself."""


class TextResponses:
    __slots__ = ("_is_unary", "_operation", "_piece", "_request", "_texts")

    def __init__(self, request: Message, operation: TextOperation, *, unary: bool) -> None:
        self._request = request
        self._operation = operation
        self._is_unary = unary
        self._piece: Message = None

    def write(self, events: list[TextEvent]) -> list[bytes]:
        messages: list[bytes] = []
        for event in events:
            if event.finish:
                messages += self._last(event, event.finish)
                continue
            if (
                self._piece is None
            ):  # these differ only in their text, so one message serves for all
                tensors, route = text.write_event(event), self._operation.route
                self._piece = _response(self._request, tensors, final=False, route=route)
                self._texts = self._piece.infer_response.raw_output_contents
            if self._texts:
                self._texts[0] = wire.pack_bytes(event.text.encode())
            messages.append(self._piece.SerializeToString())
        return messages

    def _last(self, event: TextEvent, finish: Finish) -> list[bytes]:
        request, route = self._request, self._operation.route
        adds_empty_final = not self._is_unary and wire.flag(request, wire.WANTS_EMPTY_FINAL)
        if request.outputs:
            last = _response(
                request, text.write_event(event), final=not adds_empty_final, route=route
            )
        else:  # answers differ only in id and data, and the rest is quicker to parse than to build
            frame = _last_frame(
                request.model_name, route.model, route.intent_name, not adds_empty_final
            )
            last = wire.parse_stream_message(frame)
            last.infer_response.id = request.id
            texts = map(wire.pack_bytes, (event.text.encode(), finish.reason.encode()))
            counts = (
                each.to_bytes(4, "little") for each in (finish.input_tokens, finish.output_tokens)
            )
            last.infer_response.raw_output_contents.extend((*texts, *counts))
        if finish.estimated:
            last.infer_response.parameters["token_counts_estimated"].bool_param = True
        messages = [(last.infer_response if self._is_unary else last).SerializeToString()]
        if adds_empty_final:
            messages.append(_response(request, (), final=True, route=route).SerializeToString())
        return messages


def encoded_response(request: Message, tensors: Iterable[Tensor], *, unary: bool) -> bytes:
    message = _response(request, tensors, final=True)
    return bytes((message.infer_response if unary else message).SerializeToString())


def error_response(request: Message, error: RequestError) -> bytes:
    """How one request fails on a stream that goes on."""
    message = _response(request, (), final=True)
    message.error_message = str(error)
    parameters = message.infer_response.parameters
    parameters["error_code"].string_param = error.code.name
    if isinstance(error, Overloaded):
        parameters["retry_after_ms"].int64_param = int(error.retry_after_s * 1000)
    return bytes(message.SerializeToString())


@functools.lru_cache(maxsize=1024)
def _last_frame(name: str, model: str, intent: str | None, final: bool) -> bytes:
    tensors = text.write_event(TextEvent("", Finish("stop", 0, 0)))
    request = service_pb2.ModelInferRequest(model_name=name)
    message = _response(request, tensors, final=final, route=Route(model, intent))
    del message.infer_response.raw_output_contents[:]
    return bytes(message.SerializeToString())


def _response(
    request: Message, tensors: Iterable[Tensor], *, final: bool, route: Route | None = None
) -> Message:
    message = service_pb2.ModelStreamInferResponse()
    response = message.infer_response
    response.model_name = request.model_name
    response.model_version = VERSION
    response.id = request.id
    response.parameters[wire.FINAL_RESPONSE].bool_param = final
    if route and route.intent_name:
        response.parameters["intent"].string_param = route.intent_name
        response.parameters["routed_model"].string_param = route.model
    wanted = {output.name for output in request.outputs[:]}
    wire.write_outputs(response, (each for each in tensors if not wanted or each.name in wanted))
    return message
