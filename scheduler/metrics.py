"""The gateway's own Prometheus series. Label values come from the catalog, never from clients."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headrace.core.errors import Code, RequestError
from headrace.scheduler.fleet import Fleet
from headrace.scheduler.placement import Placement
from headrace.scheduler.policy.objectives import Timing

UNKNOWN_MODEL = "(unknown)"

_WAIT_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 2, 5, 10, 30, 60, 180)
_PACE_BUCKETS_S = (0.002, 0.005, 0.01, 0.015, 0.025, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1)


@dataclass(slots=True)
class Tally:
    """Requests and their total time, which Triton's statistics call reports."""

    count: int = 0
    total_s: float = 0.0


class Metrics:
    def __init__(self, fleet: Fleet, placement: Placement) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_FleetCollector(fleet, placement))
        self.tallies: dict[tuple[str, bool], Tally] = defaultdict(Tally)
        """By name, and by whether the requests succeeded."""

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"headrace_{name}", description, labels, registry=registry)

        def seconds(name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
            name = f"headrace_{name}_seconds"
            return Histogram(name, description, ["model"], buckets=buckets, registry=registry)

        self._requests = counter("requests", "Finished requests.", "model", "code")
        self._in_flight = Gauge(
            "headrace_in_flight", "Open requests.", ["model"], registry=registry
        )
        self._duration = seconds("request_duration", "Time to a whole answer.", _WAIT_BUCKETS_S)
        self._first_token = seconds("time_to_first_token", "Of streamed answers.", _WAIT_BUCKETS_S)
        self._pace = seconds("time_per_output_token", "Mean of an answer.", _PACE_BUCKETS_S)
        self.tokens = counter("tokens", "Tokens read and written.", "model", "kind")
        self.intents = counter("intents", "Requests routed by an intent.", "intent", "model")
        self.objectives = counter("objectives", "Answers by whether on time.", "model", "met")
        self.classifier_fallbacks = counter(
            "classifier_fallbacks", "Requests given the default intent as the classifier was down."
        )

    @contextmanager
    def request(self, name: str) -> Iterator[None]:
        """Count one request under the name that its client used, however it ends."""
        started_s = time.monotonic()
        in_flight = self._in_flight.labels(name)
        in_flight.inc()
        code = Code.INTERNAL.name
        try:
            yield
            code = "OK"
        except RequestError as error:
            code = error.code.name
            raise
        except (asyncio.CancelledError, GeneratorExit):
            code = Code.CANCELLED.name
            raise
        finally:
            in_flight.dec()
            self._requests.labels(name, code).inc()
            tally = self.tallies[name, code == "OK"]
            tally.count += 1
            tally.total_s += time.monotonic() - started_s

    def answered(self, model: str, timing: Timing) -> None:
        self._duration.labels(model).observe(timing.total_s)
        if timing.first_token_s is not None:
            self._first_token.labels(model).observe(timing.first_token_s)
        if timing.per_token_s is not None:
            self._pace.labels(model).observe(timing.per_token_s)


class _FleetCollector(Collector):
    def __init__(self, fleet: Fleet, placement: Placement) -> None:
        self._fleet = fleet
        self._placement = placement

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("headrace_replica_up", "1 if it answers.", labels=["replica"])
        leases = GaugeMetricFamily("headrace_replica_in_flight", "Our leases.", labels=["replica"])
        for name, replica in self._fleet.replicas.items():
            up.add_metric([name], replica.up)
            leases.add_metric([name], replica.load.requests)
        placed = CounterMetricFamily(
            "headrace_replica_requests", "Requests sent to a replica.", labels=["replica", "model"]
        )
        for labels, count in self._fleet.placed.items():
            placed.add_metric(labels, count)
        conflicts = GaugeMetricFamily(
            "headrace_config_conflicts",
            "Models left out of their pool because their config disagrees.",
            value=len(self._fleet.directory.conflicts),
        )
        waiting = GaugeMetricFamily("headrace_waiting", "Requests held here.", labels=["model"])
        for name, count in self._placement.waiting().items():
            waiting.add_metric([name], count)
        yield from (up, leases, placed, conflicts, waiting)
