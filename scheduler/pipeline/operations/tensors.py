"""Models that the gateway does not understand: balanced request by request, bytes untouched."""

from __future__ import annotations  # or inner functions would build theirs for each request

import math
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from itertools import chain, repeat

from headrace.core.config.schema import Config
from headrace.core.contracts import tokens
from headrace.core.errors import Code, InvalidRequest, RequestError
from headrace.core.names import LLM_NAMES_PARAMETER
from headrace.scheduler.fleet.replica import HostedModel
from headrace.scheduler.pipeline.attempts import Relay
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.operations.text import CHARS_PER_TOKEN
from headrace.scheduler.placement.affinity import Sequences, sequence_key
from headrace.scheduler.placement.pools import Placement
from headrace.scheduler.policy.jobs import Job
from headrace.scheduler.policy.objectives import Timing
from headrace.scheduler.telemetry.metrics import Metrics
from headrace.scheduler.upstreams.calls import Call
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.wire import Message

_MAX_WEIGHT_TOKENS = 1 << 20  # a shape is the client's claim, which the replica has yet to check


class Passthrough:
    def __init__(
        self,
        config: Callable[[], Config],
        sequences: Sequences,
        placement: Placement,
        metrics: Metrics,
    ) -> None:
        self._config = config
        self._sequences = sequences
        self._placement = placement
        self._metrics = metrics
        self._running: dict[tuple[str, str, str], HostedModel] = {}
        """By tenant, model and request id, for TensorRT-LLM's `stop` requests to follow."""

    async def infer(
        self, request: Message, raw: bytes, caller: Caller, *, decoupled: bool
    ) -> bytes:
        if decoupled or (b"sequence_id" in raw and "sequence_id" in request.parameters):
            return await self._only_response(request, raw, caller)

        def start(host: HostedModel) -> Call[bytes]:
            return host.triton.infer(_addressed(host, request, raw, caller), caller.deadline_s)

        name, job = request.model_name, self._job(request, raw, caller)
        with Relay(self._placement, name, job, start, version=request.model_version) as relay:
            response = await relay.read()
            await relay.read()
        self._metrics.answered(name, Timing(streamed=False, total_s=caller.elapsed_s))
        return response or b""

    async def stream(
        self, request: Message, raw: bytes, caller: Caller
    ) -> AsyncGenerator[bytes, None]:
        name, job = request.model_name, self._job(request, raw, caller)
        running_as = (caller.tenant, name, request.id)
        is_stop = b"stop" in raw and _is_stop(request)
        stopped = self._running.get(running_as) if is_stop else None
        if caller.salt and is_stop and not stopped:
            raise RequestError(Code.NOT_FOUND, "none of this tenant's requests has that id")
        followable = request.id and running_as not in self._running

        def start(host: HostedModel) -> Call[bytes]:
            if followable and host.takes_tokens:
                self._running[running_as] = host
            return host.triton.stream(_addressed(host, request, raw, caller), caller.deadline_s)

        key, timing = sequence_key(request), Timing(job.streams)
        turn: AbstractAsyncContextManager[HostedModel | None] = nullcontext(stopped)
        if key:
            job.session = key.hex()
            line = self._placement.course(name, job, request.model_version).line
            turn = self._sequences.turn(key, request, line)
        try:
            async with turn as on:
                with Relay(
                    self._placement, name, job, start, version=request.model_version, on=on
                ) as relay:
                    while (response := await relay.read()) is not None:
                        if relay.call.tokens > timing.tokens:
                            timing.record(1, caller.elapsed_s)
                        yield response
        finally:
            caller.charge(timing.tokens if job.streams else 0)
            if followable:
                self._running.pop(running_as, None)
        self._metrics.answered(name, timing)

    async def _only_response(self, request: Message, raw: bytes, caller: Caller) -> bytes:
        """Triton refuses ModelInfer on a model that may stream, even when it would answer once."""
        answer, name = None, request.model_name
        async with aclosing(self.stream(request, raw, caller)) as responses:
            async for streamed in responses:
                response = wire.parse_streamed(streamed)
                if answer is not None and answer.outputs and response.outputs:
                    raise InvalidRequest(f"{name} gave several responses; use ModelStreamInfer")
                if answer is None or response.outputs:
                    answer = response
        if answer is None:
            raise RequestError(Code.INTERNAL, f"{name} gave no response")
        return bytes(answer.SerializeToString())

    def _job(self, request: Message, raw: bytes, caller: Caller) -> Job:
        """Objectives are for what looks like an LLM's request: one that limits its answer."""
        if b"shared_memory_region" in raw:
            _refuse_shared_memory(request)
        job = caller.job(1, streams=False)
        job.needs_tokens, answer_tokens = True, 0
        for tensor, data in _with_data(request):
            if (name := tensor.name) == "input_ids":
                job.prompt_tokens = min(max(1, math.prod(tensor.shape[:2])), _MAX_WEIGHT_TOKENS)
            elif name == "text_input":
                size = len(data) or sum(map(len, tensor.contents.bytes_contents))
                job.prompt_tokens = 1 + size // CHARS_PER_TOKEN
            elif name in ("stream", "streaming"):
                job.streams = any(data or tensor.contents.bool_contents)
            elif name in ("max_tokens", "request_output_len"):
                job.objectives = self._config().objectives(request.model_name)
                answer_tokens = int.from_bytes(data[:4], "little") or max(
                    tensor.contents.int_contents, default=0
                )
        # We cannot count an answer that comes whole, so it is charged as the longest it may be.
        caller.charge(job.prompt_tokens + (0 if job.streams else max(0, answer_tokens)))
        return job


def _with_data(request: Message) -> Iterator[tuple[Message, bytes]]:
    """Each input, and its raw data if it has any. A slice is far quicker to loop over."""
    return zip(request.inputs[:], chain(request.raw_input_contents[:], repeat(b"")), strict=False)


def _addressed(host: HostedModel, request: Message, raw: bytes, caller: Caller) -> bytes:
    """With the pool's own name for the model, and the tenant's salt.

    Protobuf joins two messages that are sent as one, and keeps a field's last value.
    """
    if host.name == request.model_name and not caller.salt:
        return raw
    if caller.salt and LLM_NAMES_PARAMETER in host.config.parameters:
        raise RequestError(
            Code.PERMISSION_DENIED, f"{host.name} cannot keep tenants apart; name an intent"
        )
    salted = bool(caller.salt and host.takes_salt)
    if salted and any(tensor.name == "cache_salt" for tensor in request.inputs):
        raise InvalidRequest("cache_salt is set by the gateway; leave it out")
    extra = wire.new_request(
        host.name, [tokens.INPUTS["cache_salt"].of(caller.salt.encode())] * salted
    )
    if salted and not request.raw_input_contents:
        del extra.raw_input_contents[:]
        extra.inputs[0].contents.bytes_contents.append(caller.salt.encode())
    return raw + bytes(extra.SerializeToString())


def _is_stop(request: Message) -> bool:
    return any(
        tensor.name == "stop" and any(data or tensor.contents.bool_contents)
        for tensor, data in _with_data(request)
    )


def _refuse_shared_memory(request: Message) -> None:
    for tensor in (*request.inputs, *request.outputs):
        if "shared_memory_region" in tensor.parameters:
            message = (
                "shared memory does not reach through the gateway; send tensors in the request"
            )
            raise RequestError(Code.UNIMPLEMENTED, message)
