"""One inference request in Triton's protocol: for text, for an encoder, or to pass through."""

from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace

from tritonclient.grpc import service_pb2

from headrace.core.contracts import encoders, text
from headrace.core.contracts.tensors import Tensor
from headrace.core.errors import Code, InvalidRequest, Overloaded, RequestError, quote, suggest
from headrace.core.intents import Route
from headrace.core.names import PRIORITIES
from headrace.scheduler import wire
from headrace.scheduler.caller import Caller
from headrace.scheduler.catalog import Catalog
from headrace.scheduler.dispatch import Dispatcher
from headrace.scheduler.metrics import UNKNOWN_MODEL, Metrics
from headrace.scheduler.passthrough import Passthrough
from headrace.scheduler.wire import Message

_TENANT_CHARS = 64

VERSION = "1"
"""The one version of every name that the gateway answers for itself."""


class Inference:
    def __init__(
        self, catalog: Catalog, dispatcher: Dispatcher, passthrough: Passthrough, metrics: Metrics
    ) -> None:
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._passthrough = passthrough
        self._metrics = metrics

    async def unary(self, request: Message, raw: bytes, caller: Caller) -> bytes:
        """A serialized ModelInferResponse."""
        with self._counted(request):
            caller = _as_named(request, caller)
            if self._passes_through(request):
                return await self._passthrough.infer(request, raw, caller)
            (response,) = [each async for each in self._responses(request, caller, stream=False)]
            return bytes(response.infer_response.SerializeToString())

    async def stream(
        self, request: Message, raw: bytes, caller: Caller
    ) -> AsyncGenerator[bytes, None]:
        """Serialized ModelStreamInferResponses."""
        with self._counted(request):
            caller = _as_named(request, caller)
            if self._passes_through(request):
                async with aclosing(self._passthrough.stream(request, raw, caller)) as relayed:
                    async for message in relayed:
                        yield message
            else:
                async with aclosing(self._responses(request, caller, stream=True)) as responses:
                    async for response in responses:
                        yield response.SerializeToString()

    @contextmanager
    def _counted(self, request: Message) -> Iterator[None]:
        name = request.model_name
        with self._metrics.request(name if name in self._catalog else UNKNOWN_MODEL):
            self._catalog.require(name)
            yield

    def _passes_through(self, request: Message) -> bool:
        name = request.model_name
        if name in self._catalog.encoders or self._catalog.is_routed(name):
            return False
        # An LLM that takes text still takes token ids.
        in_tokens = any(tensor.name == "input_lengths" for tensor in request.inputs)
        return in_tokens or not self._catalog.takes_text(name)

    def _responses(
        self, request: Message, caller: Caller, *, stream: bool
    ) -> AsyncGenerator[Message, None]:
        check_version(request.model_name, request.model_version)
        if request.model_name in self._catalog.encoders:
            return self._encoded(request, caller)
        return self._generated(request, caller, stream=stream)

    async def _encoded(self, request: Message, caller: Caller) -> AsyncGenerator[Message, None]:
        inputs = wire.read_inputs(request)
        texts = encoders.read_texts(inputs)
        outputs = await self._dispatcher.encode(request.model_name, texts, caller)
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
        route = await self._dispatcher.route(request.model_name, asked, caller)
        async with aclosing(self._dispatcher.generate(route, asked, caller)) as events:
            async for event in events:
                final = event.finish is not None and not empty_final
                yield _response(request, text.write_event(event), final=final, route=route)
        if empty_final:
            yield _response(request, (), final=True, route=route)


def _as_named(request: Message, caller: Caller) -> Caller:
    """A request's parameters may name its tenant and its priority."""
    if not request.parameters:
        return caller
    tenant, named = (wire.string(request, name) for name in ("tenant", "priority_class"))
    priority = next((each for each in PRIORITIES if each == named), None)
    if named and not priority:
        raise InvalidRequest(f"priority_class is {quote(named)}; {suggest(named, PRIORITIES)}")
    return replace(caller, tenant=tenant[:_TENANT_CHARS], priority=priority)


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
    for output in request.outputs:
        if output.name not in known:
            hint = suggest(output.name, known)
            raise InvalidRequest(f"there is no output {quote(output.name)}; {hint}")
        if "shared_memory_region" in output.parameters or "classification" in output.parameters:
            raise InvalidRequest(f"{output.name} takes no shared memory and no classification")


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
    wanted = {output.name for output in request.outputs}
    wire.write_outputs(response, (each for each in tensors if not wanted or each.name in wanted))
    return message
