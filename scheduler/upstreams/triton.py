"""One Triton server, over gRPC. Every failure leaves here as a RequestError."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from headrace.core.contracts import tokens
from headrace.core.contracts.model_config import ModelConfig
from headrace.core.errors import Code, RequestError
from headrace.core.requests import TokenRequest
from headrace.scheduler import wire
from headrace.scheduler.wire import Message

_QUERY_TIMEOUT_S = 5.0
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # gRPC would wait up to two minutes before it tried a late replica again.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
)


class Unreachable(RequestError):
    """The connection failed. Triton says UNAVAILABLE for a full queue too, which is not this."""


class TritonUpstream:
    def __init__(self, address: str) -> None:
        self._channel = grpc.aio.insecure_channel(f"dns:///{address}", _CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._infer: Message = self._channel.unary_unary(f"/{wire.SERVICE}/ModelInfer")
        # One call for each request, since cancelling a stream cancels everything on it. To the
        # server this is a stream whose client sent one message and said that it had no more.
        self._stream: Message = self._channel.unary_stream(f"/{wire.SERVICE}/ModelStreamInfer")

    async def close(self, grace_s: float | None = None) -> None:
        await self._channel.close(grace_s)

    async def infer(self, request: bytes, deadline_s: float) -> bytes:
        try:
            response: bytes = await self._infer(request, timeout=deadline_s - time.monotonic())
        except grpc.aio.AioRpcError as error:
            raise self._translate(error) from None
        return response

    async def stream(
        self, request: bytes, deadline_s: float
    ) -> AsyncGenerator[tuple[bytes, Message], None]:
        """Each response as it was sent, and its parsed ModelInferResponse."""
        timeout_s = deadline_s - time.monotonic()
        call = self._stream(request, timeout=timeout_s, metadata=[wire.ERRORS_AS_STATUS])
        try:
            while (raw := await call.read()) is not grpc.aio.EOF:
                message = service_pb2.ModelStreamInferResponse.FromString(raw)
                if message.error_message:  # from a server too old to know the header
                    raise RequestError(Code.INTERNAL, message.error_message)
                yield raw, message.infer_response
        except grpc.aio.AioRpcError as error:
            raise self._translate(error) from None
        finally:
            call.cancel()

    async def generate(
        self, model: str, request: TokenRequest, deadline_s: float
    ) -> AsyncGenerator[Sequence[int], None]:
        message = wire.new_request(model, tokens.write_request(request), tokens.TOKEN_OUTPUTS)
        message.parameters[wire.WANTS_EMPTY_FINAL].bool_param = True
        complete = False
        async with aclosing(self.stream(message.SerializeToString(), deadline_s)) as responses:
            async for _, response in responses:
                complete = wire.flag(response, wire.FINAL_RESPONSE)
                if new_tokens := tokens.read_tokens(wire.read_outputs(response)):
                    yield new_tokens
        if not complete:
            raise RequestError(Code.UNAVAILABLE, "the replica ended the answer before it was whole")

    async def ready_versions(self) -> dict[str, frozenset[str]]:
        index = await self._query("RepositoryIndex", service_pb2.RepositoryIndexRequest(ready=True))
        versions: dict[str, set[str]] = {}
        for model in index.models:
            versions.setdefault(model.name, set()).add(model.version)
        return {name: frozenset(found) for name, found in versions.items()}

    async def config(self, model: str, version: str = "") -> ModelConfig:
        request = service_pb2.ModelConfigRequest(name=model, version=version)
        return (await self._query("ModelConfig", request)).config

    async def metadata(self, model: str, version: str) -> Message:
        request = service_pb2.ModelMetadataRequest(name=model, version=version)
        return await self._query("ModelMetadata", request)

    async def statistics(self, model: str, version: str) -> Message:
        request = service_pb2.ModelStatisticsRequest(name=model, version=version)
        return await self._query("ModelStatistics", request)

    async def _query(self, method: str, request: Message) -> Message:
        try:
            return await getattr(self._stub, method)(request, timeout=_QUERY_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            raise self._translate(error) from None

    def _translate(self, error: grpc.aio.AioRpcError) -> RequestError:
        code = Code.__members__.get(error.code().name, Code.INTERNAL)
        connected = self._channel.get_state() is grpc.ChannelConnectivity.READY
        if code is Code.UNAVAILABLE and not connected:
            return Unreachable(code, "the replica is unreachable")
        return RequestError(code, error.details() or code.name)
