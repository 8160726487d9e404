"""The gateway's own Prometheus series. Label values come from the catalog, never from clients."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from headrace.core.errors import Code
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.peers.dialer import Dialer
from headrace.scheduler.pipeline.outcome import Outcome
from headrace.scheduler.pipeline.serve import Pipeline
from headrace.scheduler.telemetry.demand import Demands
from headrace.scheduler.telemetry.saturation import LoopWatch
from headrace.scheduler.telemetry.shadows import Shadows

_WAIT_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 2, 5, 10, 30, 60, 180)
_WHOLE_BUCKETS_S = (0.001, 0.0025, 0.005, *_WAIT_BUCKETS_S)  # an encoder answers in milliseconds
_PACE_BUCKETS_S = (0.002, 0.005, 0.01, 0.015, 0.025, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1)

Counts = Counter[tuple[str, str]]


class _Histogram:
    """The library's takes locks and builds labels for each sample. One event loop needs neither."""

    def __init__(self, name: str, description: str, bounds: Sequence[float]) -> None:
        self._name, self._description, self._bounds = name, description, bounds
        self._rows: dict[str, list[float]] = defaultdict(lambda: [0.0] * (len(bounds) + 2))

    def observe(self, model: str, value: float) -> None:
        row = self._rows[model]
        row[bisect.bisect_left(self._bounds, value)] += 1
        row[-1] += value

    def collect(self) -> Metric:
        family = HistogramMetricFamily(
            f"headrace_{self._name}_seconds", self._description, labels=["model"]
        )
        for model, (*counts, total) in self._rows.items():
            bounds = [*(str(float(each)) for each in self._bounds), "+Inf"]
            family.add_metric([model], list(zip(bounds, accumulate(counts), strict=True)), total)
        return family


class Metrics:
    """Owns one process's counts of its clients' requests."""

    def __init__(
        self,
        pipeline: Pipeline,
        shadows: Shadows,
        demands: Demands,
        loop: LoopWatch,
        dialer: Dialer,
    ) -> None:
        self.requests: Counts = Counter()
        """By the name that the client used, and the code."""
        self.seconds: dict[tuple[str, str], float] = defaultdict(float)
        """Their total time, which Triton's statistics call reports."""
        self._pipeline = pipeline
        self._shadows = shadows
        self._demands = demands
        self._loop = loop
        self._dialer = dialer
        self._tokens: Counter[tuple[str, str, str]] = Counter()
        self._objectives: Counts = Counter()
        self._retries: Counts = Counter()
        self._intents: Counts = Counter()
        self._classifier_fallbacks = 0
        self._duration = _Histogram("request_duration", "Time to a whole answer.", _WHOLE_BUCKETS_S)
        self._first_token = _Histogram(
            "time_to_first_token", "Of streamed answers.", _WAIT_BUCKETS_S
        )
        self._pace = _Histogram("time_per_output_token", "Mean of an answer.", _PACE_BUCKETS_S)
        self._process = ProcessCollector(registry=None)

    def observe(self, outcome: Outcome) -> None:
        code, purpose = outcome.code, outcome.caller.purpose
        if purpose != "served":
            if purpose == "classifier" and code not in ("OK", "CANCELLED"):
                self._classifier_fallbacks += 1
            return
        self.requests[outcome.name, code] += 1
        self.seconds[outcome.name, code] += outcome.timing.total_s
        if (operation := outcome.operation) is None:
            return
        model = operation.model
        if usage := outcome.usage:
            counted = "estimated" if usage.estimated else "exact"
            answerer = operation.adapter or model
            self._tokens[answerer, "input", counted] += usage.input_tokens
            self._tokens[answerer, "output", counted] += usage.output_tokens
        for attempt in outcome.attempts:
            if attempt.reason in ("retry", "hedge", "resume"):
                self._retries[model, attempt.reason] += 1
        for plan in outcome.plans:
            for move in plan.moves:
                self._retries[model, move] += 1
        if outcome.error is None:
            self._observe_answer(model, operation.intent, outcome)

    def collect(self) -> Iterator[Metric]:
        counted = self._pipeline.shedder.refused_by_name.items()
        shed = Counter({(name, Code.RESOURCE_EXHAUSTED.name): count for name, count in counted})
        yield from self._process.collect()
        yield from (each.collect() for each in (self._duration, self._first_token, self._pace))
        for name, description, labels, counts in (
            ("requests", "Finished requests.", ["model", "code"], self.requests + shed),
            ("tokens", "Read and written.", ["model", "kind", "count"], self._tokens),
            ("objectives", "Answers, on time or not.", ["model", "met"], self._objectives),
            ("retries", "Further tries.", ["model", "kind"], self._retries),
            ("shadows", "Copies.", ["model", "fate"], self._shadows.counts),
            ("intents", "Routed requests.", ["intent", "model"], self._intents),
        ):
            yield _counter(name, description, labels, counts.items())
        yield CounterMetricFamily(
            "headrace_classifier_fallbacks",
            "Default intents given as it was down.",
            self._classifier_fallbacks,
        )
        demand = GaugeMetricFamily(
            "headrace_demand", "Requests that would be open.", labels=["model", "pool"]
        )
        for each in self._demands.latest:
            demand.add_metric([each.model, "+".join(each.pools)], each.concurrency)
        yield demand
        yield _gauge("in_flight", "Open requests.", "model", self._in_flight().items())
        waiting = self._pipeline.placement.waiting()
        yield _gauge("waiting", "Requests held here.", "model", waiting.items())
        decided = self._pipeline.placement.decided().items()
        yield _counter("shared_placements", "By an arbiter, or alone.", ["model", "by"], decided)
        yield from self._of_the_process()

    def _of_the_process(self) -> Iterator[Metric]:
        """Workers' series are summed, so each gives its part of a mean."""
        pipeline = self._pipeline
        budget, workers = pipeline.budget, pipeline.config.gateway.workers
        for name, description, value in (
            ("saturation", "Of the workers' CPU. Over 1, they refuse.", self._loop.saturation),
            ("loop_lag_seconds", "The longest of the last second.", self._loop.lag_s),
        ):
            yield GaugeMetricFamily(f"headrace_{name}", description, value / workers)
        unreachable = self._dialer.unreachable / workers
        yield GaugeMetricFamily("headrace_peers_unreachable", "Of those needed.", unreachable)
        refused = pipeline.shedder.refused
        yield CounterMetricFamily("headrace_shed", "Refused for lack of CPU.", refused)
        held = (("requests", budget.request_bytes), ("answers", budget.answer_bytes))
        yield _gauge("open_bytes", "Held for clients.", "kind", held)

    def _observe_answer(self, model: str, intent: str | None, outcome: Outcome) -> None:
        timing = outcome.timing
        self._duration.observe(model, timing.total_s)
        if timing.first_token_s is not None:
            self._first_token.observe(model, timing.first_token_s)
            if (per_token_s := timing.per_token_s) is not None:
                self._pace.observe(model, per_token_s)
        if outcome.met_objectives is not None:
            self._objectives[model, "true" if outcome.met_objectives else "false"] += 1
        if intent:
            self._intents[intent, model] += 1

    def _in_flight(self) -> Counter[str]:
        counts = Counter({name: 0 for name, _ in self.requests})
        outcomes = (scope.outcome for scope in self._pipeline.open)
        counts.update(each.name for each in outcomes if each.caller.purpose == "served")
        return counts


def fleet_metrics(fleet: Fleet, *, shows_addresses: bool) -> Iterator[Metric]:
    """A replica asks for no key, so whoever learns its address can go around the gateway."""
    labels = {
        name: name if shows_addresses else each.spec.alias or name
        for name, each in fleet.replicas.items()
    }
    replicas = {labels[name]: each for name, each in fleet.replicas.items()}.items()
    up = ((label, each.up) for label, each in replicas)
    ejected = (
        (label, any(load.health.ejected for load in each.load.models.values()))
        for label, each in replicas
    )
    leases = ((label, each.load.total) for label, each in replicas)
    placed: Counts = Counter()
    for (name, model), count in fleet.placed.items():
        if name in labels:
            placed[labels[name], model] += count
    yield _gauge("replica_up", "1 if it answers.", "replica", up)
    yield _gauge("replica_ejected", "1 if a model on it is.", "replica", ejected)
    yield _gauge("replica_in_flight", "Our leases.", "replica", leases)
    yield _counter("replica_requests", "Sent to a replica.", ["replica", "model"], placed.items())
    conflicts = len(fleet.directory.conflicts)
    yield GaugeMetricFamily(
        "headrace_config_conflicts", "Models left out of their pool.", conflicts
    )


def _counter(
    name: str, description: str, labels: list[str], values: Iterable[tuple[Sequence[str], float]]
) -> Metric:
    family = CounterMetricFamily(f"headrace_{name}", description, labels=labels)
    for key, value in values:
        family.add_metric(key, value)
    return family


def _gauge(name: str, description: str, label: str, values: Iterable[tuple[str, float]]) -> Metric:
    family = GaugeMetricFamily(f"headrace_{name}", description, labels=[label])
    for key, value in values:
        family.add_metric([key], value)
    return family
