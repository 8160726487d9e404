"""Models that the gateway does not understand: balanced request by request, bytes untouched."""

import math
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from headrace.core.errors import Code, InvalidRequest, RequestError
from headrace.scheduler import wire
from headrace.scheduler.affinity import Sequences, sequence_key
from headrace.scheduler.dispatch import CHARS_PER_TOKEN, Clock
from headrace.scheduler.fleet import Fleet
from headrace.scheduler.metrics import Metrics
from headrace.scheduler.policy.load import Lease
from headrace.scheduler.policy.objectives import Timing
from headrace.scheduler.replica import HostedModel
from headrace.scheduler.wire import Message

_MAX_WEIGHT_TOKENS = 1 << 20  # a shape is the client's claim, which the replica has yet to check


class Passthrough:
    def __init__(self, fleet: Fleet, metrics: Metrics) -> None:
        self._fleet = fleet
        self._metrics = metrics
        self._sequences = Sequences(fleet)
        self._running: dict[tuple[str, str], HostedModel] = {}
        """By model and request id, for TensorRT-LLM's `stop` requests to follow."""

    async def infer(self, request: Message, raw: bytes, clock: Clock) -> bytes:
        async with self._placed(request) as (host, _):
            raw = _addressed(host, request, raw)
            if host.streams:
                response = await _only_response(host, raw, clock)
            else:
                response = await host.replica.upstream.infer(raw, clock.deadline_s)
        self._metrics.answered(request.model_name, Timing(streamed=False, total_s=clock.elapsed_s))
        return response

    async def stream(
        self, request: Message, raw: bytes, clock: Clock
    ) -> AsyncGenerator[bytes, None]:
        async with self._placed(request) as (host, lease):
            timing = Timing(host.streams)
            responses = host.replica.upstream.stream(
                _addressed(host, request, raw), clock.deadline_s
            )
            async with aclosing(responses):
                async for raw_response, response in responses:
                    lease.prefilled()
                    if response.outputs:
                        timing.record(1, clock.elapsed_s)
                    yield raw_response
        self._metrics.answered(request.model_name, timing)

    @asynccontextmanager
    async def _placed(self, request: Message) -> AsyncIterator[tuple[HostedModel, Lease]]:
        _refuse_shared_memory(request)
        tokens = _prompt_tokens(request)
        if key := sequence_key(request):
            async with self._sequences.turn(key, request) as host:
                with self._fleet.lease(host, tokens) as lease:
                    yield host, lease
            return
        running_as = (request.model_name, request.id)
        stopped = self._running.get(running_as) if _is_stop(request) else None
        host = stopped or self._fleet.choose(request.model_name, tokens, request.model_version)
        followable = host.takes_tokens and request.id and running_as not in self._running
        if followable:
            self._running[running_as] = host
        try:
            with self._fleet.lease(host, tokens) as lease:
                yield host, lease
        finally:
            if followable:
                del self._running[running_as]


async def _only_response(host: HostedModel, raw: bytes, clock: Clock) -> bytes:
    """Triton refuses ModelInfer on a model that may stream, even when it would answer once."""
    answer = None
    async with aclosing(host.replica.upstream.stream(raw, clock.deadline_s)) as responses:
        async for _, response in responses:
            if answer is not None and answer.outputs and response.outputs:
                raise InvalidRequest(f"{host.name} gave several responses; use ModelStreamInfer")
            if answer is None or response.outputs:
                answer = response
    if answer is None:
        raise RequestError(Code.INTERNAL, f"{host.name} gave no response")
    return bytes(answer.SerializeToString())


def _addressed(host: HostedModel, request: Message, raw: bytes) -> bytes:
    """The request under the pool's own name for the model. Protobuf keeps a field's last value."""
    if host.name == request.model_name:
        return raw
    return raw + bytes(wire.new_request(host.name, ()).SerializeToString())


def _prompt_tokens(request: Message) -> int:
    for index, tensor in enumerate(request.inputs):
        if tensor.name == "input_ids":
            return min(max(1, math.prod(tensor.shape[:2])), _MAX_WEIGHT_TOKENS)
        if tensor.name == "text_input":
            raw = request.raw_input_contents[index : index + 1]
            return 1 + sum(map(len, raw or tensor.contents.bytes_contents)) // CHARS_PER_TOKEN
    return 1


def _is_stop(request: Message) -> bool:
    return any(tensor.name == "stop" for tensor in request.inputs)


def _refuse_shared_memory(request: Message) -> None:
    for tensor in (*request.inputs, *request.outputs):
        if "shared_memory_region" in tensor.parameters:
            message = (
                "shared memory does not reach through the gateway; send tensors in the request"
            )
            raise RequestError(Code.UNIMPLEMENTED, message)
