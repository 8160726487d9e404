"""What a gateway's process reports to the control process each second, and what it hears back."""

import math
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

from headrace.scheduler.policy.weights import Weights

PERIOD_S = 1.0

_BUCKET_RATIO = 1.05
_SHORTEST_S = 0.001

LedgerPurpose = Literal["served", "retried", "shadow", "probe"]
"""Under `retried` comes what replicas did for a client's request beyond the answer that it got."""

Histogram = dict[int, int]
"""Counts of times, by `bucket_of`."""


def bucket_of(seconds: float) -> int:
    return math.ceil(math.log(max(seconds, _SHORTEST_S) / _SHORTEST_S, _BUCKET_RATIO))


def top_of(bucket: int) -> float:
    return _SHORTEST_S * _BUCKET_RATIO**bucket


@dataclass(slots=True)
class Tally:
    """How one pool has done while a rollout is under way. It holds no text."""

    answered: int = 0
    failed: int = 0
    total: Histogram = field(default_factory=dict)
    first_token: Histogram = field(default_factory=dict)
    compared: int = 0
    agreement: float = 0
    """Summed over the shadow's answers that were compared."""

    def add(self, other: "Tally") -> None:
        self.answered += other.answered
        self.failed += other.failed
        self.compared += other.compared
        self.agreement += other.agreement
        for ours, theirs in ((self.total, other.total), (self.first_token, other.first_token)):
            for bucket, count in theirs.items():
                ours[bucket] = ours.get(bucket, 0) + count


@dataclass(slots=True)
class UsageRow:
    model: str
    pool: str
    tenant: str
    purpose: LedgerPurpose
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    estimated_tokens: int = 0
    usd: float = 0


@dataclass(slots=True)
class Capacity:
    """Replicas that are paid for by the hour."""

    sharers: list[tuple[str, str]]
    """The models that they hold, each with its pool."""
    gpus: float = 0
    usd_per_hour: float = 0


class Batch(BaseModel):
    """One process's batches are numbered from 1, and each starts where the last one ended."""

    number: int
    start_s: float
    end_s: float
    usage: list[UsageRow] = []
    capacity: list[Capacity] = []
    tallies: dict[str, dict[str, Tally]] = {}
    """By model and pool."""


@dataclass(slots=True)
class ReplicaUse:
    name: str
    pool: str
    requests: int
    """This process's. The rest is from the replica's metrics, and None where those are missing."""
    active: float | None = None
    kv_share: float | None = None
    gpu_utilization: float | None = None


@dataclass(slots=True)
class Demand:
    model: str
    pools: list[str]
    concurrency: float
    replicas: list[ReplicaUse] = field(default_factory=list)


class Round(BaseModel):
    """Probes for a gateway to send to each of some pools."""

    id: str
    model: str
    intent: str | None
    pools: list[str]
    prompts: list[str]
    max_tokens: int


Answers = dict[str, list[str | None]]
"""By pool, one for each prompt of a round. None where the request failed."""


class GatewayReport(BaseModel):
    gateway: str
    process: str
    batches: list[Batch]
    answers: dict[str, Answers] = {}
    """By round."""
    demands: list[Demand] = []
    final: bool = False


class ControlReply(BaseModel):
    weights: Weights
    rounds: list[Round] = []
