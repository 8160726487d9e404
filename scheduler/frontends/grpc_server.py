"""The gRPC server: Triton's service, standard health, and reflection."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection
from tritonclient.grpc import service_pb2

from headrace.core.config.schema import GatewaySettings
from headrace.core.errors import Code, Overloaded, RequestError
from headrace.scheduler import wire
from headrace.scheduler.caller import Caller
from headrace.scheduler.catalog import Catalog
from headrace.scheduler.frontends.client_stream import ClientStream
from headrace.scheduler.frontends.descriptions import Descriptions
from headrace.scheduler.frontends.inference import Inference
from headrace.scheduler.wire import Message

Context = grpc.aio.ServicerContext[Any, Any]
Query = Callable[[Message], Awaitable[Message]]

_HEALTH_SERVICE = "grpc.health.v1.Health"
_WATCH_PERIOD_S = 0.5
_STATUS_CHARS = 1500  # a status travels in a header, which clients cap at 8 KB


def create_server(
    settings: GatewaySettings, catalog: Catalog, inference: Inference, descriptions: Descriptions
) -> grpc.aio.Server:
    options = [
        ("grpc.max_receive_message_length", settings.max_message_mb << 20),
        # Otherwise a second gateway on this port would silently take half of the connections.
        ("grpc.so_reuseport", 0),
    ]
    server = grpc.aio.server(options=options)
    triton = _InferenceService(settings, inference).handlers() | _query_handlers(descriptions)
    for service, handlers in (
        (wire.SERVICE, triton),
        (_HEALTH_SERVICE, _Health(catalog).handlers()),
    ):
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    services = (wire.SERVICE, _HEALTH_SERVICE, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(services, server)
    return server


async def _abort(context: Context, error: RequestError) -> NoReturn:
    hint = []
    if isinstance(error, Overloaded):  # gRPC's own retry policies wait as long as this says
        hint.append(("grpc-retry-pushback-ms", str(int(error.retry_after_s * 1000))))
    await context.abort(grpc.StatusCode[error.code.name], str(error)[:_STATUS_CHARS], tuple(hint))


class _InferenceService:
    """These handlers take and give raw bytes, so that what passes through is never rewritten."""

    def __init__(self, settings: GatewaySettings, inference: Inference) -> None:
        self._settings = settings
        self._inference = inference

    def handlers(self) -> dict[str, Any]:
        return {
            "ModelInfer": grpc.unary_unary_rpc_method_handler(self._infer),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream_infer),
        }

    async def _infer(self, raw: bytes, context: Context) -> bytes:
        try:
            return await self._inference.unary(wire.parse_request(raw), raw, self._caller(context))
        except RequestError as error:
            await _abort(context, error)

    async def _stream_infer(self, messages: AsyncIterator[bytes], context: Context) -> None:
        headers = {tuple(header) for header in context.invocation_metadata() or ()}
        stream = ClientStream(
            self._inference,
            self._settings,
            lambda: self._caller(context),
            ends_on_error=wire.ERRORS_AS_STATUS in headers,
        )
        try:
            await stream.run(messages, context.write)
        except RequestError as error:
            await _abort(context, error)

    def _caller(self, context: Context) -> Caller:
        timeout_s = self._settings.request_timeout_s
        if (remaining_s := context.time_remaining()) is not None:
            timeout_s = min(timeout_s, remaining_s)
        now_s = time.monotonic()
        return Caller(now_s, now_s + timeout_s)


def _query_handlers(descriptions: Descriptions) -> dict[str, Any]:
    """Every other method of the service. Those not named here are refused."""
    queries: dict[str, Query] = {
        "ServerLive": descriptions.server_live,
        "ServerReady": descriptions.server_ready,
        "ServerMetadata": descriptions.server_metadata,
        "ModelReady": descriptions.model_ready,
        "ModelMetadata": descriptions.model_metadata,
        "ModelConfig": descriptions.model_config,
        "ModelStatistics": descriptions.model_statistics,
        "RepositoryIndex": descriptions.repository_index,
    }
    methods = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods
    return {
        method.name: _query_handler(queries.get(method.name) or _refusal(method.name), method)
        for method in methods
        if method.input_type.name != "ModelInferRequest"
    }


def _refusal(method_name: str) -> Query:
    async def refuse(_: Message) -> NoReturn:
        message = f"the gateway refuses {method_name}: clients may not manage its replicas"
        raise RequestError(Code.UNIMPLEMENTED, message)

    return refuse


def _query_handler(query: Query, method: Any) -> Any:
    async def handle(request: Message, context: Context) -> bytes:
        try:
            return bytes((await query(request)).SerializeToString())
        except RequestError as error:
            await _abort(context, error)

    parse = getattr(service_pb2, method.input_type.name).FromString
    return grpc.unary_unary_rpc_method_handler(handle, request_deserializer=parse)


class _Health:
    """Asks the catalog each time. The library's servicer would need telling of every change."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def handlers(self) -> dict[str, Any]:
        coding = (
            health_pb2.HealthCheckRequest.FromString,
            health_pb2.HealthCheckResponse.SerializeToString,
        )
        return {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *coding),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *coding),
        }

    async def _check(self, request: Message, context: Context) -> Message:
        response = self._status(request.service)
        if response.status == response.SERVICE_UNKNOWN:
            await _abort(context, RequestError(Code.NOT_FOUND, "unknown service"))
        return response

    async def _watch(self, request: Message, context: Context) -> NoReturn:
        sent = None
        while True:
            if (response := self._status(request.service)) != sent:
                await context.write(sent := response)
            await asyncio.sleep(_WATCH_PERIOD_S)

    def _status(self, service: str) -> Message:
        if service not in ("", wire.SERVICE):
            return health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        status = "SERVING" if self._catalog.can_serve else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(status=status)
