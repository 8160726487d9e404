"""One Triton server, over gRPC. Every failure leaves here as a RequestError."""

import asyncio
import functools
import operator
import os
import re
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import fields
from typing import Any, Self

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from headrace.core.config.pools import ClientTls
from headrace.core.contracts import tokens
from headrace.core.contracts.model_config import ModelConfig
from headrace.core.errors import Code, RequestError
from headrace.core.names import KEY_VARIABLE
from headrace.core.requests import TokenRequest
from headrace.scheduler.policy.health import Lost
from headrace.scheduler.transport.tls import channel_credentials, tls_from_environment
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.wire import Message

_QUERY_TIMEOUT_S = 5.0
# A deadline costs gRPC a tenth of a call, so only a near one is sent on. We watch the others.
_SENT_DEADLINE_S = 300.0
_SWEEP_PERIOD_S = 1.0
_settings_of = operator.attrgetter(*(each.name for each in fields(TokenRequest)[1:]))
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # gRPC would wait up to two minutes before it tried a late replica again.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.use_local_subchannel_pool", 1),
)
_REFUSAL = re.compile(r"\b(inputs?|outputs?|batch-size|parameter|vocabulary|prompt|must)\b")
_TRANSPORT_WORDS = (
    "Socket closed",
    "Connection reset",
    "Cancelling all calls",
    "GOAWAY",
    "recvmsg",
)


class TritonUpstream:
    def __init__(self, address: str, tls: ClientTls | None = None, key: str | None = None) -> None:
        """A `key` is for calling a gateway. Triton itself knows none."""
        target = f"dns:///{address}"
        if tls:
            self._channel = grpc.aio.secure_channel(
                target, channel_credentials(tls), _CHANNEL_OPTIONS
            )
        else:
            self._channel = grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)
        # Never `triton_grpc_error`: before 2.68, Triton then uses freed memory after an error.
        self._headers = grpc.aio.Metadata(*([("authorization", f"Bearer {key}")] if key else []))
        self.watched: dict[_GrpcCall, float] = {}
        """Calls that have a far deadline."""
        self._is_sweeping = False
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._infer: Message = self._channel.unary_unary(f"/{wire.SERVICE}/ModelInfer")
        # One call for each request, since cancelling a stream cancels everything on it. To the
        # server this is a stream whose client sent one message and said that it had no more.
        self._stream: Message = self._channel.unary_stream(f"/{wire.SERVICE}/ModelStreamInfer")

    @classmethod
    def to_gateway(cls, address: str) -> Self:
        """As our own commands call one: with the key and the TLS that the environment names."""
        return cls(address, tls_from_environment(), os.environ.get(KEY_VARIABLE))

    async def close(self, grace_s: float | None = None) -> None:
        await self._channel.close(grace_s)

    def infer(self, request: bytes, deadline_s: float) -> "UnaryCall":
        return UnaryCall(self, self._infer, request, deadline_s, None)

    def stream(self, request: bytes, deadline_s: float) -> "StreamCall":
        return StreamCall(self, self._stream, request, deadline_s, self._headers)

    def tokens(self, model: str, request: TokenRequest, deadline_s: float) -> "TokenCall":
        # Protobuf joins two messages that are sent as one, and most requests' settings are alike.
        prompt = wire.new_request(model, tokens.write_prompt(request.prompt)).SerializeToString()
        settings = _serialized_settings(_settings_of(request))
        return TokenCall(self, self._stream, prompt + settings, deadline_s, self._headers)

    async def responses(self, request: bytes, deadline_s: float) -> AsyncGenerator[Message, None]:
        call = self.stream(request, deadline_s)
        try:
            while (raw := await call.read()) is not None:
                yield wire.parse_streamed(raw)
        finally:
            call.abandon()

    async def generate(self, model: str, request: TokenRequest, deadline_s: float) -> list[int]:
        call, answer = self.tokens(model, request, deadline_s), list[int]()
        try:
            while new_tokens := await call.read():
                answer += new_tokens
        finally:
            call.abandon()
        return answer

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

    def translate(self, error: grpc.aio.AioRpcError) -> RequestError:
        code, details = (
            Code.__members__.get(error.code().name, Code.INTERNAL),
            error.details() or "",
        )
        connected = self._channel.get_state() is grpc.ChannelConnectivity.READY
        if code is Code.UNAVAILABLE and (
            not connected or any(each in details for each in _TRANSPORT_WORDS)
        ):
            return Lost("the replica is unreachable", reached="failed to connect" not in details)
        return RequestError(code, details or code.name)

    def watch(self, call: "_GrpcCall", deadline_s: float) -> None:
        self.watched[call] = deadline_s
        if not self._is_sweeping:
            self._sweep()

    def _sweep(self) -> None:
        now_s = time.monotonic()
        for call in [call for call, deadline_s in self.watched.items() if deadline_s <= now_s]:
            call.end(RequestError(Code.DEADLINE_EXCEEDED, "the deadline has passed"))
        self._is_sweeping = bool(self.watched)
        if self._is_sweeping:
            asyncio.get_running_loop().call_later(_SWEEP_PERIOD_S, self._sweep)

    async def _query(self, method: str, request: Message) -> Message:
        try:
            return await getattr(self._stub, method)(request, timeout=_QUERY_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            raise self.translate(error) from None


@functools.lru_cache(maxsize=256)
def _serialized_settings(settings: tuple[Any, ...]) -> bytes:
    tensors = tokens.write_settings(TokenRequest([], *settings))
    message = wire.new_request("", tensors, tokens.TOKEN_OUTPUTS)
    message.parameters[wire.WANTS_EMPTY_FINAL].bool_param = True
    return bytes(message.SerializeToString())


def _code_of(problem: str, response: Message) -> Code:
    """A gateway names the code of an error on a stream. Triton gives only its words."""
    if named := Code.__members__.get(wire.string(response, "error_code")):
        return named
    return Code.INVALID_ARGUMENT if _REFUSAL.search(problem) else Code.INTERNAL


class _GrpcCall:
    __slots__ = ("_call", "_ending", "_upstream", "_whole", "tokens")

    def __init__(
        self, upstream: TritonUpstream, method: Any, request: bytes, deadline_s: float, headers: Any
    ) -> None:
        self.tokens = 0
        self._upstream = upstream
        self._whole = False
        self._ending: RequestError | None = None
        if (timeout_s := deadline_s - time.monotonic()) < _SENT_DEADLINE_S:
            self._call = method(request, timeout=timeout_s, metadata=headers)
        else:
            self._call = method(request, metadata=headers)
            upstream.watch(self, deadline_s)

    def abandon(self, reason: str = "") -> None:
        if self._call.done():
            self._upstream.watched.pop(self, None)
        else:
            self.end(Lost(reason or "the call was ended"))

    def end(self, why: RequestError) -> None:
        self._upstream.watched.pop(self, None)
        self._ending = why
        self._call.cancel()

    def _failure(self, error: BaseException) -> BaseException:
        """gRPC tells of a cancelled call as it does of a cancelled task."""
        if isinstance(error, grpc.aio.AioRpcError):
            return self._upstream.translate(error)
        task = asyncio.current_task()
        return (
            error if task and task.cancelling() else self._ending or Lost("the replica was closed")
        )

    async def _next(self) -> bytes | None:
        try:
            raw: bytes | Any = await self._call.read()
        except (grpc.aio.AioRpcError, asyncio.CancelledError) as error:
            raise self._failure(error) from None
        if raw is grpc.aio.EOF:
            return None
        if problem := wire.streamed_error(raw):
            raise RequestError(_code_of(problem, wire.parse_streamed(raw)), problem)
        return raw


class UnaryCall(_GrpcCall):
    __slots__ = ()

    async def read(self) -> bytes | None:
        if self._whole:
            return None
        try:
            response: bytes = await self._call
        except (grpc.aio.AioRpcError, asyncio.CancelledError) as error:
            raise self._failure(error) from None
        finally:
            self._upstream.watched.pop(self, None)
        self._whole = True
        return response


class StreamCall(_GrpcCall):
    """Gives each ModelStreamInferResponse as it was sent."""

    __slots__ = ()

    async def read(self) -> bytes | None:
        if (raw := await self._next()) and not wire.is_empty_final(raw):
            self.tokens += 1
        return raw


class TokenCall(_GrpcCall):
    __slots__ = ("_reader",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._reader = wire.TokenReader()

    def abandon(self, reason: str = "") -> None:
        """A call that has given its final response is about to end, which we need not wait for."""
        if self._whole:
            self._call.add_done_callback(lambda _: _GrpcCall.abandon(self))
        else:
            super().abandon(reason)

    async def read(self) -> Sequence[int] | None:
        while not self._whole:
            if (raw := await self._next()) is None:
                raise Lost("the replica ended the answer before it was whole")
            new_tokens, self._whole = self._reader.read(raw)
            if new_tokens:
                self.tokens += len(new_tokens)
                return new_tokens
        return None
