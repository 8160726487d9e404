"""The main path: classify, tokenize, place, stream."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace

from headrace.core.config.schema import Config
from headrace.core.contracts import encoders
from headrace.core.contracts.tensors import Tensor
from headrace.core.errors import RequestError
from headrace.core.intents import CLASSIFIED_CHARS, Route
from headrace.core.names import CLASSIFIER, ENSEMBLE
from headrace.core.requests import Finish, TextEvent, TextRequest
from headrace.core.text.completion import Completion
from headrace.scheduler import wire
from headrace.scheduler.catalog import Catalog
from headrace.scheduler.fleet import Fleet
from headrace.scheduler.metrics import Metrics
from headrace.scheduler.policy.objectives import Timing

CHARS_PER_TOKEN = 4
"""For weighing a text that the gateway does not tokenize."""

_INLINE_CHARS = 2000  # about a millisecond's tokenizing; anything longer goes to a thread


@dataclass(frozen=True, slots=True)
class Clock:
    """When a request arrived and when it must end, in `time.monotonic` seconds."""

    arrived_s: float
    deadline_s: float

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.arrived_s


class Dispatcher:
    def __init__(self, config: Config, catalog: Catalog, fleet: Fleet, metrics: Metrics) -> None:
        self._config = config
        self._catalog = catalog
        self._fleet = fleet
        self._metrics = metrics

    async def route(self, name: str, request: TextRequest, clock: Clock) -> Route:
        if name == ENSEMBLE and CLASSIFIER in self._catalog.encoders:
            return self._catalog.route_intent(await self._classify(request.text, clock))
        return self._catalog.route(name)

    async def generate(
        self, route: Route, request: TextRequest, clock: Clock
    ) -> AsyncGenerator[TextEvent, None]:
        completion = await self._prepare(route, request)
        asked = completion.token_request
        await self._fleet.await_expected(route.model, clock.deadline_s)
        host = self._fleet.choose(route.model, len(asked.prompt))
        if not host.streams:
            asked = replace(asked, stream=False)
        timing = Timing(asked.stream)
        with self._fleet.lease(host, len(asked.prompt)) as lease:
            responses = host.replica.upstream.generate(host.name, asked, clock.deadline_s)
            async with aclosing(responses):
                async for tokens in responses:
                    lease.prefilled()
                    timing.record(len(tokens), clock.elapsed_s)
                    if event := completion.feed(tokens):
                        yield event
                    if completion.cut_short:
                        break
        last = completion.finish()
        timing.total_s = timing.total_s or clock.elapsed_s
        assert last.finish
        self._count(route, timing, last.finish)
        yield last

    async def encode(self, name: str, texts: list[str], deadline_s: float) -> dict[str, Tensor]:
        """Call an embedder or the classifier."""
        tokens = 1 + sum(map(len, texts)) // CHARS_PER_TOKEN
        host = self._fleet.choose(name, tokens)
        request = wire.new_request(host.name, [encoders.write_texts(texts)])
        with self._fleet.lease(host, tokens):
            raw = await host.replica.upstream.infer(request.SerializeToString(), deadline_s)
        return wire.read_outputs(wire.parse_response(raw))

    async def _classify(self, text: str, clock: Clock) -> str | None:
        patience_s = self._config.classifier.timeout_ms / 1000
        deadline_s = min(clock.deadline_s, time.monotonic() + patience_s)
        try:
            outputs = await self.encode(CLASSIFIER, [text[:CLASSIFIED_CHARS]], deadline_s)
            return str(outputs[encoders.INTENT.name].values[0].decode())
        except (RequestError, KeyError):
            self._metrics.classifier_fallbacks.inc()
            return None

    async def _prepare(self, route: Route, request: TextRequest) -> Completion:
        codec = self._catalog.codec(route.model)
        if len(request.text) + sum(map(len, request.bad_words)) > _INLINE_CHARS:
            return await asyncio.to_thread(Completion, codec, request, route.intent)
        return Completion(codec, request, route.intent)

    def _count(self, route: Route, timing: Timing, finish: Finish) -> None:
        metrics = self._metrics
        metrics.answered(route.model, timing)
        metrics.tokens.labels(route.model, "input").inc(finish.input_tokens)
        metrics.tokens.labels(route.model, "output").inc(finish.output_tokens)
        if route.intent_name:
            metrics.intents.labels(route.intent_name, route.model).inc()
        if objectives := self._config.objectives(route.model, route.intent):
            metrics.objectives.labels(route.model, str(timing.meets(objectives)).lower()).inc()
