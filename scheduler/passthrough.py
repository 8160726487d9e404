"""Models that the gateway does not understand: balanced request by request, bytes untouched."""

import math
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from headrace.core.config.schema import Config
from headrace.core.errors import Code, InvalidRequest, RequestError
from headrace.scheduler import wire
from headrace.scheduler.affinity import Sequences, sequence_key
from headrace.scheduler.caller import Caller
from headrace.scheduler.dispatch import CHARS_PER_TOKEN
from headrace.scheduler.fleet import Fleet
from headrace.scheduler.metrics import Metrics
from headrace.scheduler.placement import Placement
from headrace.scheduler.policy.jobs import Job
from headrace.scheduler.policy.lease import Lease
from headrace.scheduler.policy.objectives import Timing
from headrace.scheduler.replica import HostedModel
from headrace.scheduler.wire import Message

_MAX_WEIGHT_TOKENS = 1 << 20  # a shape is the client's claim, which the replica has yet to check


class Passthrough:
    def __init__(
        self, config: Config, fleet: Fleet, placement: Placement, metrics: Metrics
    ) -> None:
        self._config = config
        self._placement = placement
        self._metrics = metrics
        self._sequences = Sequences(fleet)
        self._running: dict[tuple[str, str], HostedModel] = {}
        """By model and request id, for TensorRT-LLM's `stop` requests to follow."""

    async def infer(self, request: Message, raw: bytes, caller: Caller) -> bytes:
        async with self._placed(request, caller) as (host, _):
            raw = _addressed(host, request, raw)
            if host.streams:
                response = await _only_response(host, raw, caller)
            else:
                response = await host.replica.upstream.infer(raw, caller.deadline_s)
        self._metrics.answered(request.model_name, Timing(streamed=False, total_s=caller.elapsed_s))
        return response

    async def stream(
        self, request: Message, raw: bytes, caller: Caller
    ) -> AsyncGenerator[bytes, None]:
        async with self._placed(request, caller) as (host, lease):
            timing = Timing(host.streams)
            responses = host.replica.upstream.stream(
                _addressed(host, request, raw), caller.deadline_s
            )
            async with aclosing(responses):
                async for raw_response, response in responses:
                    if response.outputs:
                        timing.record(1, caller.elapsed_s)
                        lease.progress(timing.tokens, time.monotonic())
                    yield raw_response
            lease.release(time.monotonic(), timing.tokens if lease.answer.streams else None)
        self._metrics.answered(request.model_name, timing)

    @asynccontextmanager
    async def _placed(
        self, request: Message, caller: Caller
    ) -> AsyncIterator[tuple[HostedModel, Lease]]:
        _refuse_shared_memory(request)
        name, job, place = request.model_name, self._job(request, caller), self._placement.place
        if key := sequence_key(request):
            async with (
                self._sequences.turn(key, request) as host,
                place(name, job, on=host) as placed,
            ):
                yield placed
            return
        running_as = (name, request.id)
        stopped = self._running.get(running_as) if _is_stop(request) else None
        async with place(name, job, request.model_version, on=stopped) as (host, lease):
            followable = host.takes_tokens and request.id and running_as not in self._running
            if followable:
                self._running[running_as] = host
            try:
                yield host, lease
            finally:
                if followable:
                    del self._running[running_as]

    def _job(self, request: Message, caller: Caller) -> Job:
        """Objectives are for what looks like an LLM's request: one that limits its answer."""
        job = caller.job(_prompt_tokens(request), streams=False)
        for index, tensor in enumerate(request.inputs):
            if tensor.name in ("stream", "streaming"):
                raw = request.raw_input_contents[index : index + 1]
                job.streams = any(raw[0] if raw else tensor.contents.bool_contents)
            elif tensor.name in ("max_tokens", "request_output_len"):
                job.objectives = self._config.objectives(request.model_name)
        return job


async def _only_response(host: HostedModel, raw: bytes, caller: Caller) -> bytes:
    """Triton refuses ModelInfer on a model that may stream, even when it would answer once."""
    answer = None
    async with aclosing(host.replica.upstream.stream(raw, caller.deadline_s)) as responses:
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
