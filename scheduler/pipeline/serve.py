"""The main path: classify, tokenize, place, stream. Every front end takes it."""

import asyncio
import time
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial
from typing import Any

from headrace.core.config.schema import Config
from headrace.core.contracts import encoders
from headrace.core.contracts.tensors import Tensor
from headrace.core.errors import Code, RequestError
from headrace.core.intents import CLASSIFIED_CHARS, Route
from headrace.core.names import CLASSIFIER, ENSEMBLE
from headrace.core.requests import Finish, TextEvent, TextRequest
from headrace.core.text.completion import Completion
from headrace.scheduler.fleet.replica import HostedModel
from headrace.scheduler.pipeline.attempts import Relay
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.catalog import Catalog
from headrace.scheduler.pipeline.operations.text import CHARS_PER_TOKEN, Answer
from headrace.scheduler.placement.pools import Placement
from headrace.scheduler.policy.jobs import Job, prefix_hashes
from headrace.scheduler.policy.objectives import Timing
from headrace.scheduler.telemetry.metrics import Metrics
from headrace.scheduler.telemetry.shadows import Shadows
from headrace.scheduler.upstreams.calls import Call
from headrace.scheduler.upstreams.openai.upstream import parse_object
from headrace.scheduler.upstreams.triton import wire

_INLINE_CHARS = 2000  # about a millisecond's tokenizing; anything longer goes to a thread


class Dispatcher:
    def __init__(
        self,
        config: Config,
        catalog: Catalog,
        placement: Placement,
        metrics: Metrics,
        shadows: Shadows,
    ) -> None:
        self._config = config
        self._catalog = catalog
        self._placement = placement
        self._metrics = metrics
        self._shadows = shadows

    async def route(self, name: str, request: TextRequest, caller: Caller) -> Route:
        if name == ENSEMBLE and CLASSIFIER in self._catalog.encoders:
            return self._catalog.route_intent(await self._classify(request.text, caller))
        return self._catalog.route(name)

    async def generate(
        self, route: Route, request: TextRequest, caller: Caller
    ) -> AsyncGenerator[TextEvent, None]:
        completion = await self._tokenize(route, request)
        job = self._job(route, request, completion, caller)
        answer = Answer(request, route.intent, completion, job, caller.salt)
        timing = Timing(job.streams)
        shadow_pool, said = self._shadows.sample(route.model, job), ""
        caller.charge(job.prompt_tokens)
        try:
            with Relay(
                self._placement, route.model, job, answer.start, resume=answer.resume
            ) as relay:
                while not answer.cut_short and (piece := await relay.read()) is not None:
                    if timing.streamed and timing.first_token_s is None:
                        timing.first_token_s = caller.elapsed_s
                    if event := answer.take(piece):
                        said += event.text if shadow_pool else ""
                        yield event
                last = answer.finish(relay.call)
                relay.counts = last.finish
        finally:
            caller.charge(answer.output_tokens)
        assert last.finish
        timing.tokens, timing.total_s = last.finish.output_tokens, caller.elapsed_s
        if not caller.pool:
            self._count(route, job, relay.host, timing, last.finish)
        if shadow_pool:
            ask = partial(self.whole_text, route, request)
            self._shadows.send(
                route.model, shadow_pool, caller, request.chars, said + last.text, ask
            )
        yield last

    async def whole_text(self, route: Route, request: TextRequest, caller: Caller) -> str:
        return "".join([each.text async for each in self.generate(route, request, caller)])

    async def encode(self, name: str, texts: list[str], caller: Caller) -> dict[str, Tensor]:
        """Call an embedder or the classifier."""

        def start(host: HostedModel) -> Call[bytes | list[bytes]]:
            if host.speaks_openai:
                return host.openai.post(
                    "embeddings", {"model": host.name, "input": texts}, caller.deadline_s
                )
            request = wire.new_request(host.name, [encoders.write_texts(texts)])
            return host.triton.infer(request.SerializeToString(), caller.deadline_s)

        job = caller.job(1 + sum(map(len, texts)) // CHARS_PER_TOKEN, streams=False)
        caller.charge(job.prompt_tokens)
        with Relay(self._placement, name, job, start) as relay:
            answer = await relay.read() or b""
            await relay.read()
        if isinstance(answer, bytes):
            return wire.read_outputs(wire.parse_response(answer))
        return _embeddings(parse_object(answer[0]), len(texts))

    async def _classify(self, text: str, caller: Caller) -> str | None:
        patience_s = self._config.classifier.timeout_ms / 1000
        deadline_s = min(caller.deadline_s, time.monotonic() + patience_s)
        try:
            ours = replace(caller, deadline_s=deadline_s, grant=None)
            outputs = await self.encode(CLASSIFIER, [text[:CLASSIFIED_CHARS]], ours)
            return str(outputs[encoders.INTENT.name].values[0].decode())
        except (RequestError, KeyError):
            self._metrics.classifier_fallbacks.inc()
            return None

    async def _tokenize(self, route: Route, request: TextRequest) -> Completion | None:
        if (codec := self._catalog.codec(route.model)) is None:
            return None
        if request.chars + sum(map(len, request.bad_words)) > _INLINE_CHARS:
            return await asyncio.to_thread(Completion, codec, request, route.intent)
        return Completion(codec, request, route.intent)

    def _job(
        self, route: Route, request: TextRequest, completion: Completion | None, caller: Caller
    ) -> Job:
        if completion:
            asked = completion.token_request
            job = caller.job(len(asked.prompt), streams=asked.stream)
            job.max_tokens, job.prefix = asked.max_tokens, prefix_hashes(asked.prompt, caller.salt)
        else:
            job = caller.job(1 + request.chars // CHARS_PER_TOKEN, streams=request.stream)
            job.max_tokens = request.max_tokens or job.max_tokens
        # What no vendor can honour must not be sent to one while a pool of ours could answer.
        job.needs_tokens = bool(completion and (request.bad_words or request.end_id is not None))
        job.objectives = self._config.objectives(route.model, route.intent)
        if route.intent and route.intent_name:
            job.kind, job.priority = route.intent_name, caller.priority or route.intent.priority
        return job

    def _count(
        self, route: Route, job: Job, host: HostedModel, timing: Timing, finish: Finish
    ) -> None:
        met = None
        if job.objectives:
            met = timing.meets(
                job.objectives, host.load.pace.costs.idle_prefill_s(job.prompt_tokens)
            )
        self._metrics.answered(route.model, timing, finish, met)
        if route.intent_name:
            self._metrics.intents.labels(route.intent_name, route.model).inc()


def _embeddings(answer: dict[str, Any], count: int) -> dict[str, Tensor]:
    try:
        rows = [
            each["embedding"] for each in sorted(answer["data"], key=lambda each: each["index"])
        ]
        values = [float(value) for row in rows for value in row]
        if len(rows) == count and len(values) == count * len(rows[0]):
            return {"embedding": Tensor("embedding", "FP32", (count, len(rows[0])), values)}
    except (KeyError, TypeError, ValueError):
        pass
    raise RequestError(Code.INTERNAL, "the upstream's embeddings have the wrong shape")
