"""One Triton server: what it holds, and the streams that are open to it."""

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from headrace.core.contracts.model_config import ModelConfig
from headrace.core.errors import Code, RequestError
from headrace.scheduler.transport.channel import Channel
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.sequences import SequenceStream
from headrace.scheduler.upstreams.triton.wire import Message

_QUERY_TIMEOUT_S = 5.0


class TritonUpstream:
    """Owns the channel. Each request is a call of its own, since cancelling a stream cancels
    everything on it. Only a sequence's requests share one."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._sequences: dict[bytes, SequenceStream] = {}

    async def close(self, grace_s: float | None = None) -> None:
        await self.channel.close(grace_s)

    def sequence(self, key: bytes, *, decoupled: bool) -> SequenceStream:
        if key not in self._sequences:
            self._sequences[key] = SequenceStream(
                self.channel, decoupled=decoupled, on_end=lambda: self._sequences.pop(key)
            )
        return self._sequences[key]

    def notify(self, request: bytes, deadline_s: float) -> None:
        """Send a request whose response nobody needs."""
        self.channel.stream(wire.STREAM_INFER, request, deadline_s, _Nobody()).release()

    async def ready_versions(self) -> dict[str, frozenset[str]]:
        index = await self._query("RepositoryIndex", ready=True)
        versions: dict[str, set[str]] = {}
        for model in index.models:
            versions.setdefault(model.name, set()).add(model.version)
        return {name: frozenset(found) for name, found in versions.items()}

    async def config(self, model: str) -> ModelConfig:
        return (await self._query("ModelConfig", name=model)).config

    async def metadata(self, model: str, version: str) -> Message:
        return await self._query("ModelMetadata", name=model, version=version)

    async def statistics(self, model: str, version: str) -> Message:
        return await self._query("ModelStatistics", name=model, version=version)

    async def _query(self, method: str, **fields: object) -> Message:
        request = getattr(service_pb2, f"{method}Request")(**fields).SerializeToString()
        raw = await self.channel.query(f"/{wire.SERVICE}/{method}", request, _QUERY_TIMEOUT_S)
        try:
            return getattr(service_pb2, f"{method}Response").FromString(raw)
        except DecodeError:
            raise RequestError(Code.INTERNAL, f"its reply to {method} is malformed") from None


class _Nobody:
    def received(self, messages: list[bytes]) -> None: ...

    def ended(self, error: RequestError | None) -> None: ...
