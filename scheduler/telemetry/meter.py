"""Counting what each pool serves, and pricing it, until the control process has taken it."""

from collections import defaultdict, deque

from headrace.core.config.schema import Config
from headrace.core.requests import Finish
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.policy.jobs import Job
from headrace.scheduler.telemetry.reports import Batch, Capacity, Tally, UsageRow

OTHER_TENANTS = "(other)"

_MAX_ROWS = 5000  # in a batch: where there are no keys, clients can invent tenants
_MAX_KEPT_ROWS = 200_000


class Meter:
    def __init__(self, config: Config, fleet: Fleet, now_s: float) -> None:
        self.config = config
        self.batches: deque[Batch] = deque()
        self.started_s = now_s
        """When the batch that is being filled began, by the wall clock."""
        self._fleet = fleet
        self._number = 0
        self._usage: dict[tuple[str, str, str, str], UsageRow] = {}
        self._tallies: dict[str, dict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))

    def used(self, model: str, pool: str, job: Job, counts: Finish, requests: int) -> None:
        key = (model, pool, job.tenant, job.purpose)
        if (usage := self._usage.get(key)) is None:
            tenant = job.tenant if len(self._usage) < _MAX_ROWS else OTHER_TENANTS
            usage = self._usage.setdefault(
                (model, pool, tenant, job.purpose), UsageRow(model, pool, tenant, job.purpose)
            )
        usage.requests += requests
        usage.input_tokens += counts.input_tokens
        usage.output_tokens += counts.output_tokens
        if counts.estimated:
            usage.estimated_tokens += counts.input_tokens + counts.output_tokens

    def tally(self, model: str, pool: str) -> Tally:
        return self._tallies[model][pool]

    def seal(self, now_s: float) -> None:
        """End the batch. The oldest give way to it in the end, and the ledger then shows a gap."""
        for usage in self._usage.values():
            if price := self.config.price(usage.model, usage.pool):
                usage.usd = price.of_tokens(usage.input_tokens, usage.output_tokens)
        self._number += 1
        batch = Batch(
            number=self._number,
            start_s=self.started_s,
            end_s=max(now_s, self.started_s),
            usage=list(self._usage.values()),
            capacity=self._capacity(),
            tallies=self._tallies,
        )
        self.batches.append(batch)
        self.started_s = batch.end_s
        self._usage = {}
        self._tallies.clear()
        rows = sum(map(_rows, self.batches))
        while rows > _MAX_KEPT_ROWS:
            rows -= _rows(self.batches.popleft())

    def _capacity(self) -> list[Capacity]:
        """A replica that is idle, draining or down is paid for all the same."""
        groups: dict[tuple[tuple[str, str], ...], int] = defaultdict(int)
        for replica in self._fleet.replicas.values():
            places = sorted((model, each.pool) for model, each in replica.spec.memberships.items())
            groups[tuple(places)] += 1
        found = (capacity_of(self.config, list(places), count) for places, count in groups.items())
        return [each for each in found if each.gpus or each.usd_per_hour]


def capacity_of(config: Config, sharers: list[tuple[str, str]], replicas: int) -> Capacity:
    """Models that share a replica pay for it once, at the highest price that any of them names."""
    gpus = usd_per_hour = 0.0
    for model, name in sharers:
        if price := config.price(model, name):
            ranks = config.models[model].in_pool(name).engine.ranks if model in config.models else 1
            each = (price.gpus or ranks) if price.usd_per_gpu_hour else 0
            gpus = max(gpus, each)
            usd_per_hour = max(usd_per_hour, each * price.usd_per_gpu_hour + price.usd_per_hour)
    return Capacity(sharers, gpus * replicas, usd_per_hour * replicas)


def _rows(batch: Batch) -> int:
    return 1 + len(batch.usage) + len(batch.capacity) + 10 * len(batch.tallies)
