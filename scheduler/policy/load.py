"""Load is what we sent, corrected by what Triton reports.

Our own leases are exact and instant, and count for the whole replica, whose models share its
hardware. Scraped metrics lag, and include our own work. They are used only for what is left
after ours is taken out: the load from other gateways and direct clients.

A gauge is a little older than its scrape, so it may still count a request of ours that has just
ended. Taking out our *peak* since the last scrape never mistakes that for a stranger's. The
price is that a little foreign load can hide behind a burst of our own.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

# Utilization is busy time, which one stream can fill, so it is weak evidence of a queue.
_REQUESTS_ON_A_BUSY_GPU = 4


@dataclass(frozen=True, slots=True)
class EngineGauges:
    active_requests: float
    kv_share: float | None


@dataclass(frozen=True, slots=True)
class Report:
    """One scrape of a replica."""

    engines: Mapping[str, EngineGauges]
    gpu_utilization: float | None


@dataclass(frozen=True, slots=True)
class ForeignLoad:
    requests: float
    kv_share: float
    signal: Literal["engine", "gpu"]


class ReplicaLoad:
    def __init__(self) -> None:
        self.requests = 0
        self.prefill_tokens = 0
        """Prompt tokens that we sent, and whose first answer has not come."""
        self.models: dict[str, ModelLoad] = {}

    def model(self, name: str) -> "ModelLoad":
        if name not in self.models:
            self.models[name] = ModelLoad(self, frozenset([name]))
        return self.models[name]

    def absorb(self, report: Report, expires_s: float) -> None:
        for model in self.models.values():
            model.reported = self._foreign(model, report)
            model.expires_s = expires_s
        for model in self.models.values():
            model.peak_requests = model.requests

    def _foreign(self, model: "ModelLoad", report: Report) -> ForeignLoad | None:
        if engines := model.reaches & report.engines.keys():
            gauges = [report.engines[name] for name in engines]
            own = sum(each.peak_requests for each in self.models.values() if each.reaches & engines)
            active = sum(each.active_requests for each in gauges)
            requests = max(0.0, active - own)
            kv_share = max(each.kv_share or 0.0 for each in gauges)
            if own:  # share the blocks out by requests
                kv_share *= requests / max(active, 1)
            return ForeignLoad(requests, kv_share, "engine")
        if report.gpu_utilization is not None:
            own = sum(each.peak_requests for each in self.models.values())
            requests = max(0.0, report.gpu_utilization * _REQUESTS_ON_A_BUSY_GPU - own)
            return ForeignLoad(requests, 0.0, "gpu")
        return None


@dataclass(slots=True, eq=False)
class ModelLoad:
    """One model on one replica."""

    replica: ReplicaLoad
    reaches: frozenset[str]
    """The models that do its work: itself, and any that it calls."""
    requests: int = 0
    peak_requests: int = 0
    reported: ForeignLoad | None = None
    expires_s: float = 0.0

    def foreign(self, now_s: float) -> ForeignLoad | None:
        """None is unknown: the metric is missing or stale."""
        return self.reported if now_s < self.expires_s else None


class Lease:
    """One request's load on one replica, from its creation to the end of its `with` block."""

    __slots__ = ("_load", "_prefill_tokens")

    def __init__(self, load: ModelLoad, prompt_tokens: int) -> None:
        self._load = load
        self._prefill_tokens = prompt_tokens
        load.requests += 1
        load.peak_requests = max(load.peak_requests, load.requests)
        load.replica.requests += 1
        load.replica.prefill_tokens += prompt_tokens

    def prefilled(self) -> None:
        self._load.replica.prefill_tokens -= self._prefill_tokens
        self._prefill_tokens = 0

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.prefilled()
        self._load.requests -= 1
        self._load.replica.requests -= 1
