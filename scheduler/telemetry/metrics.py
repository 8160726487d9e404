"""The gateway's own Prometheus series. Label values come from the catalog, never from clients."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client import Counter as LibraryCounter
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from headrace.core.requests import Finish
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.placement.pools import Placement
from headrace.scheduler.policy.objectives import Timing
from headrace.scheduler.telemetry.shadows import Shadows

_WAIT_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 2, 5, 10, 30, 60, 180)
_PACE_BUCKETS_S = (0.002, 0.005, 0.01, 0.015, 0.025, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1)

Counts = Counter[tuple[str, ...]]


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


class Metrics(Collector):
    def __init__(self, placement: Placement, shadows: Shadows) -> None:
        self.requests: Counts = Counter()
        """By the name that the client used, and the code."""
        self.seconds: dict[tuple[str, str], float] = defaultdict(float)
        """Their total time, which Triton's statistics call reports."""
        self.in_flight: Counter[str] = Counter()
        self._placement = placement
        self._shadows = shadows
        self._tokens: Counts = Counter()
        self._objectives: Counts = Counter()
        self._duration = _Histogram("request_duration", "Time to a whole answer.", _WAIT_BUCKETS_S)
        self._first_token = _Histogram(
            "time_to_first_token", "Of streamed answers.", _WAIT_BUCKETS_S
        )
        self._pace = _Histogram("time_per_output_token", "Mean of an answer.", _PACE_BUCKETS_S)
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.intents = LibraryCounter(
            "headrace_intents", "Routed requests.", ["intent", "model"], registry=registry
        )
        self.classifier_fallbacks = LibraryCounter(
            "headrace_classifier_fallbacks",
            "Default intents given as it was down.",
            registry=registry,
        )

    def answered(
        self, model: str, timing: Timing, finish: Finish | None = None, met: bool | None = None
    ) -> None:
        self._duration.observe(model, timing.total_s)
        if timing.first_token_s is not None:
            self._first_token.observe(model, timing.first_token_s)
            if (per_token_s := timing.per_token_s) is not None:
                self._pace.observe(model, per_token_s)
        if finish:
            counted = "estimated" if finish.estimated else "exact"
            self._tokens[model, "input", counted] += finish.input_tokens
            self._tokens[model, "output", counted] += finish.output_tokens
        if met is not None:
            self._objectives[model, "true" if met else "false"] += 1

    def collect(self) -> Iterator[Metric]:
        yield from self._registry.collect()
        yield from (each.collect() for each in (self._duration, self._first_token, self._pace))
        yield _counter("requests", "Finished requests.", ["model", "code"], self.requests.items())
        yield _counter(
            "tokens", "Read and written.", ["model", "kind", "count"], self._tokens.items()
        )
        yield _counter(
            "objectives", "Answers, on time or not.", ["model", "met"], self._objectives.items()
        )
        yield _counter(
            "retries", "Further tries.", ["model", "kind"], self._placement.retries.items()
        )
        yield _counter("shadows", "Copies.", ["model", "fate"], self._shadows.counts.items())
        demand = GaugeMetricFamily(
            "headrace_demand", "Requests that would be open.", labels=["model", "pool"]
        )
        for each in self._placement.demands:
            demand.add_metric([each.model, "+".join(each.pools)], each.concurrency)
        yield demand
        yield _gauge("in_flight", "Open requests.", "model", self.in_flight.items())
        yield _gauge("waiting", "Requests held here.", "model", self._placement.waiting().items())


def fleet_metrics(fleet: Fleet) -> Iterator[Metric]:
    replicas = fleet.replicas.items()
    ejected = (
        (name, any(each.health.ejected for each in replica.load.models.values()))
        for name, replica in replicas
    )
    yield _gauge(
        "replica_up", "1 if it answers.", "replica", ((name, each.up) for name, each in replicas)
    )
    yield _gauge("replica_ejected", "1 if a model on it is.", "replica", ejected)
    yield _gauge(
        "replica_in_flight",
        "Our leases.",
        "replica",
        ((name, each.load.total) for name, each in replicas),
    )
    yield _counter(
        "replica_requests", "Sent to a replica.", ["replica", "model"], fleet.placed.items()
    )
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
