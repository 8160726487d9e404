"""The main path: classify, tokenize, place, stream."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from headrace.core.config.schema import Config
from headrace.core.contracts import encoders
from headrace.core.contracts.tensors import Tensor
from headrace.core.errors import RequestError
from headrace.core.intents import CLASSIFIED_CHARS, Route
from headrace.core.names import CLASSIFIER, ENSEMBLE
from headrace.core.requests import Finish, TextEvent, TextRequest, TokenRequest
from headrace.core.text.completion import Completion
from headrace.scheduler import wire
from headrace.scheduler.caller import Caller
from headrace.scheduler.catalog import Catalog
from headrace.scheduler.metrics import Metrics
from headrace.scheduler.placement import Placement
from headrace.scheduler.policy.jobs import Job, prefix_hashes
from headrace.scheduler.policy.objectives import Timing

CHARS_PER_TOKEN = 4
"""For weighing a text that the gateway does not tokenize."""

_INLINE_CHARS = 2000  # about a millisecond's tokenizing; anything longer goes to a thread


class Dispatcher:
    def __init__(
        self, config: Config, catalog: Catalog, placement: Placement, metrics: Metrics
    ) -> None:
        self._config = config
        self._catalog = catalog
        self._placement = placement
        self._metrics = metrics

    async def route(self, name: str, request: TextRequest, caller: Caller) -> Route:
        if name == ENSEMBLE and CLASSIFIER in self._catalog.encoders:
            return self._catalog.route_intent(await self._classify(request.text, caller))
        return self._catalog.route(name)

    async def generate(
        self, route: Route, request: TextRequest, caller: Caller
    ) -> AsyncGenerator[TextEvent, None]:
        completion = await self._prepare(route, request)
        asked = completion.token_request
        job = self._job(route, asked, caller)
        async with self._placement.place(route.model, job) as (host, lease):
            if not host.streams:
                asked = replace(asked, stream=False)
            timing = Timing(asked.stream)
            responses = host.replica.upstream.generate(host.name, asked, caller.deadline_s)
            async with aclosing(responses):
                async for tokens in responses:
                    now_s = time.monotonic()
                    timing.record(len(tokens), now_s - caller.arrived_s)
                    lease.progress(timing.tokens, now_s)
                    if event := completion.feed(tokens):
                        yield event
                    if completion.cut_short:
                        break
            lease.release(time.monotonic(), timing.tokens)
        last = completion.finish()
        timing.total_s = timing.total_s or caller.elapsed_s
        assert last.finish
        self._count(
            route, timing, last.finish, lease.load.pace.costs.idle_prefill_s(job.prompt_tokens)
        )
        yield last

    async def encode(self, name: str, texts: list[str], caller: Caller) -> dict[str, Tensor]:
        """Call an embedder or the classifier."""
        job = caller.job(1 + sum(map(len, texts)) // CHARS_PER_TOKEN, streams=False)
        async with self._placement.place(name, job) as (host, _):
            request = wire.new_request(host.name, [encoders.write_texts(texts)])
            raw = await host.replica.upstream.infer(request.SerializeToString(), caller.deadline_s)
        return wire.read_outputs(wire.parse_response(raw))

    def _job(self, route: Route, asked: TokenRequest, caller: Caller) -> Job:
        job = caller.job(len(asked.prompt), streams=asked.stream)
        job.max_tokens = asked.max_tokens
        job.prefix = prefix_hashes(asked.prompt)
        job.objectives = self._config.objectives(route.model, route.intent)
        if route.intent and route.intent_name:
            job.kind, job.priority = route.intent_name, caller.priority or route.intent.priority
        return job

    async def _classify(self, text: str, caller: Caller) -> str | None:
        patience_s = self._config.classifier.timeout_ms / 1000
        hurried = replace(caller, deadline_s=min(caller.deadline_s, time.monotonic() + patience_s))
        try:
            outputs = await self.encode(CLASSIFIER, [text[:CLASSIFIED_CHARS]], hurried)
            return str(outputs[encoders.INTENT.name].values[0].decode())
        except (RequestError, KeyError):
            self._metrics.classifier_fallbacks.inc()
            return None

    async def _prepare(self, route: Route, request: TextRequest) -> Completion:
        codec = self._catalog.codec(route.model)
        if len(request.text) + sum(map(len, request.bad_words)) > _INLINE_CHARS:
            return await asyncio.to_thread(Completion, codec, request, route.intent)
        return Completion(codec, request, route.intent)

    def _count(self, route: Route, timing: Timing, finish: Finish, idle_prefill_s: float) -> None:
        metrics = self._metrics
        metrics.answered(route.model, timing)
        metrics.tokens.labels(route.model, "input").inc(finish.input_tokens)
        metrics.tokens.labels(route.model, "output").inc(finish.output_tokens)
        if route.intent_name:
            metrics.intents.labels(route.intent_name, route.model).inc()
        if objectives := self._config.objectives(route.model, route.intent):
            met = timing.meets(objectives, idle_prefill_s)
            metrics.objectives.labels(route.model, str(met).lower()).inc()
