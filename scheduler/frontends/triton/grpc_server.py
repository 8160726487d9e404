"""The gRPC server, on grpcio: Triton's service, standard health, and reflection."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection
from tritonclient.grpc import service_pb2

from headrace.core.errors import Code, Overloaded, RequestError
from headrace.scheduler.frontends.service import Service
from headrace.scheduler.frontends.triton.client_stream import ClientStream
from headrace.scheduler.frontends.triton.descriptions import Descriptions
from headrace.scheduler.frontends.triton.inference import Inference
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.crashes import as_request_error
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.wire import Message

Context = grpc.aio.ServicerContext[Any, Any]
Query = Callable[[Descriptions, Message], Awaitable[Message]]

_HEALTH_SERVICE = "grpc.health.v1.Health"
_REQUEST_ID = "x-request-id"
_ERRORS_AS_STATUS = ("triton_grpc_error", "true")
"""As in Triton, a stream with this header ends at its first error, with that error's code."""
_MAX_PENDING_CALLS = 20_000
_OPEN_METHODS = ("ServerLive", "ServerReady")
_WATCH_PERIOD_S = 0.5
_STATUS_CHARS = 1500  # a status travels in a header, which clients cap at 8 KB


def create_server(gateway: Service) -> grpc.aio.Server:
    settings = gateway.pipeline.config.gateway
    options = [
        ("grpc.max_receive_message_length", settings.max_message_mb << 20),
        ("grpc.max_connection_idle_ms", min(int(settings.idle_timeout_s * 1000), 2**31 - 1)),
        ("grpc.enable_channelz", 0),
        # Clients then connect again, and so find new gateways. Their open calls go on.
        ("grpc.max_connection_age_ms", int(settings.max_connection_age_s * 1000)),
        # Otherwise a second gateway on this port would silently take half of the connections.
        ("grpc.so_reuseport", int(settings.workers > 1)),
        # gRPC cancels calls at random once 1,000 have arrived and not been taken up.
        ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING_CALLS),
    ]
    server = grpc.aio.server(options=options)
    triton = _InferenceService(gateway).handlers() | _query_handlers(gateway)
    for service, handlers in (
        (wire.SERVICE, triton),
        (_HEALTH_SERVICE, _Health(gateway).handlers()),
    ):
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    services = (wire.SERVICE, _HEALTH_SERVICE, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(services, server)
    return server


async def _abort(context: Context, error: RequestError) -> NoReturn:
    trailers = list(context.trailing_metadata() or ())
    if isinstance(error, Overloaded):  # gRPC's own retry policies wait as long as this says
        trailers.append(("grpc-retry-pushback-ms", str(int(error.retry_after_s * 1000))))
    await context.abort(
        grpc.StatusCode[error.code.name], str(error)[:_STATUS_CHARS], tuple(trailers)
    )


def _headers(context: Context) -> dict[str, Any]:
    return dict(context.invocation_metadata() or ())


class _InferenceService:
    """These handlers take and give raw bytes, so that what passes through is never rewritten."""

    def __init__(self, gateway: Service) -> None:
        self._gateway = gateway

    def handlers(self) -> dict[str, Any]:
        return {
            "ModelInfer": grpc.unary_unary_rpc_method_handler(self._infer),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream_infer),
        }

    async def _infer(self, raw: bytes, context: Context) -> bytes:
        headers, pipeline = _headers(context), self._gateway.pipeline
        try:
            caller = self._caller(context, headers, self._identify(context, headers))
            try:
                request = wire.parse_request(raw)
            except RequestError as error:
                pipeline.refuse("", caller, error)
                raise
            inference = Inference(pipeline, caller, request, raw, unary=True)
            pieces, _ = await pipeline.whole(request.model_name, caller, inference.read)
            return inference.write(pieces)[0]
        except RequestError as error:
            await _abort(context, error)

    async def _stream_infer(self, _: object, context: Context) -> None:
        headers, numbers = _headers(context), itertools.count(1)
        call_id = self._identify(context, headers)
        try:
            self._caller(context, headers, call_id)
        except RequestError as error:
            await _abort(context, error)
        stream = ClientStream(
            self._gateway,
            lambda: self._caller(context, headers, f"{call_id}/{next(numbers)}"),
            ends_on_error=_ERRORS_AS_STATUS in headers.items(),
        )
        outbox, room = stream.outbox, asyncio.Event()
        reading = asyncio.create_task(_read_requests(context, stream, room))
        try:
            while messages := await outbox.take():
                room.set()
                for message in messages:
                    await context.write(message)
        finally:
            reading.cancel()
            stream.cancel()
        if outbox.error:
            await _abort(context, outbox.error)

    def _identify(self, context: Context, headers: dict[str, Any]) -> str:
        request_id = self._gateway.request_id(headers.get(_REQUEST_ID))
        context.set_trailing_metadata(((_REQUEST_ID, request_id),))
        return request_id

    def _caller(self, context: Context, headers: dict[str, Any], request_id: str) -> Caller:
        key, traceparent = headers.get("authorization"), headers.get("traceparent")
        return self._gateway.caller(key, request_id, traceparent, context.time_remaining())


async def _read_requests(context: Context, stream: ClientStream, room: asyncio.Event) -> None:
    """While a client leaves its refusals unread, no more of its requests are read."""
    try:
        while not stream.outbox.is_closed and (raw := await context.read()) is not grpc.aio.EOF:
            if not stream.received(raw) and stream.outbox.is_full:
                room.clear()
                await room.wait()
    except Exception as error:
        stream.outbox.close(as_request_error(error, "on a stream"))
    stream.no_more()


def _query_handlers(gateway: Service) -> dict[str, Any]:
    """Every other method of the service. Those not named here are refused."""
    queries: dict[str, Query] = {
        "ServerLive": Descriptions.server_live,
        "ServerReady": Descriptions.server_ready,
        "ServerMetadata": Descriptions.server_metadata,
        "ModelReady": Descriptions.model_ready,
        "ModelMetadata": Descriptions.model_metadata,
        "ModelConfig": Descriptions.model_config,
        "ModelStatistics": Descriptions.model_statistics,
        "RepositoryIndex": Descriptions.repository_index,
    }
    methods = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods
    return {
        method.name: _query_handler(gateway, queries.get(method.name), method)
        for method in methods
        if method.input_type.name != "ModelInferRequest"
    }


def _query_handler(gateway: Service, query: Query | None, method: Any) -> Any:
    async def handle(request: Message, context: Context) -> bytes:
        try:
            grant = None
            if method.name not in _OPEN_METHODS:
                grant = gateway.pipeline.gate.authenticate(_headers(context).get("authorization"))
            if query is None:
                message = f"the gateway refuses {method.name}: clients may not manage its replicas"
                raise RequestError(Code.UNIMPLEMENTED, message)
            return bytes((await query(Descriptions(gateway, grant), request)).SerializeToString())
        except RequestError as error:
            await _abort(context, error)

    parse = getattr(service_pb2, method.input_type.name).FromString
    return grpc.unary_unary_rpc_method_handler(handle, request_deserializer=parse)


class _Health:
    """Asks the gateway each time. The library's servicer would need telling of every change."""

    def __init__(self, gateway: Service) -> None:
        self._gateway = gateway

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

    async def _watch(self, request: Message, context: Context) -> None:
        sent = None
        while True:
            if (response := self._status(request.service)) != sent:
                await context.write(sent := response)
            if self._gateway.closed:  # the drain waits for every open call
                return
            await asyncio.sleep(_WATCH_PERIOD_S)

    def _status(self, service: str) -> Message:
        if service not in ("", wire.SERVICE):
            return health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        status = "SERVING" if self._gateway.ready else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(status=status)
