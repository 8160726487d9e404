"""One inference request in Triton's protocol: for text, for an encoder, or to pass through."""

import functools
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import replace

from tritonclient.grpc import service_pb2

from headrace.core.contracts import encoders, text
from headrace.core.contracts.tensors import Tensor
from headrace.core.errors import Code, InvalidRequest, Overloaded, RequestError, quote, suggest
from headrace.core.intents import Route
from headrace.core.requests import Finish, TextEvent
from headrace.scheduler.frontends.service import Service, Visit
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.wire import Message

VERSION = "1"
"""The one version of every name that the gateway answers for itself."""


class Inference:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def unary(self, request: Message, raw: bytes, caller: Caller) -> bytes:
        """A serialized ModelInferResponse."""
        service = self._service
        with Visit(service, name := request.model_name, caller):
            self._label(request, caller)
            if self._passes_through(request, raw):
                decoupled = service.catalog.is_decoupled(name)
                return await service.passthrough.infer(request, raw, caller, decoupled=decoupled)
            (response,) = [each async for each in self._responses(request, caller, stream=False)]
            return bytes(response.infer_response.SerializeToString())

    async def stream(
        self, request: Message, raw: bytes, caller: Caller
    ) -> AsyncGenerator[bytes, None]:
        """Serialized ModelStreamInferResponses."""
        with Visit(self._service, request.model_name, caller):
            self._label(request, caller)
            if self._passes_through(request, raw):
                async with aclosing(
                    self._service.passthrough.stream(request, raw, caller)
                ) as relayed:
                    async for message in relayed:
                        yield message
            else:
                async with aclosing(self._responses(request, caller, stream=True)) as responses:
                    async for response in responses:
                        yield response.SerializeToString()

    def _label(self, request: Message, caller: Caller) -> None:
        if request.parameters:
            named = (
                wire.string(request, name) for name in ("tenant", "priority_class", "session_id")
            )
            self._service.label(caller, *named)

    def _passes_through(self, request: Message, raw: bytes) -> bool:
        name = request.model_name
        if name in self._service.catalog.encoders or self._service.catalog.is_routed(name):
            return False
        # An LLM that takes text still takes token ids.
        if not self._service.catalog.takes_text(name):
            return True
        return b"input_lengths" in raw and any(
            each.name == "input_lengths" for each in request.inputs
        )

    def _responses(
        self, request: Message, caller: Caller, *, stream: bool
    ) -> AsyncGenerator[Message, None]:
        check_version(request.model_name, request.model_version)
        if request.model_name in self._service.catalog.encoders:
            return self._encoded(request, caller)
        return self._generated(request, caller, stream=stream)

    async def _encoded(self, request: Message, caller: Caller) -> AsyncGenerator[Message, None]:
        inputs = wire.read_inputs(request)
        texts = encoders.read_texts(inputs)
        outputs = await self._service.dispatcher.encode(request.model_name, texts, caller)
        _check_outputs(request, outputs)
        tensors = list(outputs.values())
        if len(inputs[0].shape) == 1:  # it came with no batch dimension, so it leaves with none
            tensors = [replace(tensor, shape=tensor.shape[1:]) for tensor in tensors]
        yield _response(request, tensors, final=True)

    async def _generated(
        self, request: Message, caller: Caller, *, stream: bool
    ) -> AsyncGenerator[Message, None]:
        _check_outputs(request, text.OUTPUTS)
        asked = text.read_request(wire.read_inputs(request))
        if asked.stream and not stream:
            asked = replace(asked, stream=False)
        empty_final = stream and wire.flag(request, wire.WANTS_EMPTY_FINAL)
        route = await self._service.dispatcher.route(request.model_name, asked, caller)
        piece = None
        async with aclosing(self._service.dispatcher.generate(route, asked, caller)) as events:
            async for event in events:
                if event.finish:
                    last = _last_response(request, event, route, final=not empty_final)
                    if event.finish.estimated:
                        last.infer_response.parameters["token_counts_estimated"].bool_param = True
                    yield last
                else:  # these differ only in their text, so one message serves for all
                    piece = piece or _response(
                        request, text.write_event(event), final=False, route=route
                    )
                    if contents := piece.infer_response.raw_output_contents:
                        contents[0] = wire.pack_bytes(event.text.encode())
                    yield piece
        if empty_final:
            yield _response(request, (), final=True, route=route)


def check_version(name: str, version: str) -> None:
    if version not in ("", VERSION):
        raise RequestError(Code.NOT_FOUND, f"{name} has only version {VERSION}")


def error_response(request: Message, error: RequestError) -> bytes:
    """How one request fails on a stream that goes on."""
    message = _response(request, (), final=True)
    message.error_message = str(error)
    message.infer_response.parameters["error_code"].string_param = error.code.name
    if isinstance(error, Overloaded):
        message.infer_response.parameters["retry_after_ms"].int64_param = int(
            error.retry_after_s * 1000
        )
    return bytes(message.SerializeToString())


def _check_outputs(request: Message, known: Iterable[str]) -> None:
    for output in request.outputs[:]:
        if output.name not in known:
            hint = suggest(output.name, known)
            raise InvalidRequest(f"there is no output {quote(output.name)}; {hint}")
        if "shared_memory_region" in output.parameters or "classification" in output.parameters:
            raise InvalidRequest(f"{output.name} takes no shared memory and no classification")


def _last_response(request: Message, event: TextEvent, route: Route, *, final: bool) -> Message:
    """Answers differ only in id and data. The rest is quicker to parse than to build."""
    finish = event.finish
    if request.outputs or finish is None:
        return _response(request, text.write_event(event), final=final, route=route)
    frame = _last_frame(request.model_name, route.model, route.intent_name, final)
    message = service_pb2.ModelStreamInferResponse.FromString(frame)
    response = message.infer_response
    response.id = request.id
    texts = map(wire.pack_bytes, (event.text.encode(), finish.reason.encode()))
    counts = (each.to_bytes(4, "little") for each in (finish.input_tokens, finish.output_tokens))
    response.raw_output_contents.extend((*texts, *counts))
    return message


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
