"""One request's course over its model's pools: where it is, where it may go, and what it owes."""

import time
from collections.abc import Collection
from typing import TYPE_CHECKING

from headrace.core.errors import Code, RequestError
from headrace.core.requests import Finish
from headrace.scheduler.fleet.replica import HostedModel
from headrace.scheduler.placement.queue import Line, Placed
from headrace.scheduler.placement.spill import SpillCap
from headrace.scheduler.policy.jobs import Job
from headrace.scheduler.policy.load import ModelLoad
from headrace.scheduler.telemetry.reports import bucket_of

if TYPE_CHECKING:
    from headrace.scheduler.placement.pools import Placement

_PATIENCE = 0.25  # of the time to a first token: the rest is left for the pool that it spills to
_LONGEST_PATIENCE_S = 1.0


class Course:
    __slots__ = ("_caps", "_left", "_next", "_placement", "_reserved", "_watched", "line")

    def __init__(
        self,
        placement: "Placement",
        lines: list[Line],
        caps: dict[Line, SpillCap] | None = None,
        *,
        watched: bool = False,
    ) -> None:
        """`lines` are in order of preference. A `watched` request is evidence in a rollout."""
        self.line = lines[0]
        self.line.arrived += 1
        self._next = lines[1:]
        self._placement = placement
        self._caps = caps
        self._watched = watched
        self._left: tuple[Line, ...] = ()
        self._reserved: tuple[SpillCap, float] | None = None

    def offer(self, job: Job) -> Placed | None:
        """Place a job now if that can be done, as it nearly always can."""
        if (self._next or self._caps) and not self.line.is_fit:
            self.divert(job)
        return self.line.offer(job)

    async def wait(self, job: Job) -> Placed:
        while True:
            try:
                may_spill = self._caps and job.priority != "background"
                patience = (_patience_s(job), lambda: self._spill(job)) if may_spill else None
                placed = await self.line.wait(job, patience)
            except RequestError as error:
                if error.code is Code.DEADLINE_EXCEEDED or not self.divert(job):
                    raise
                placed = None
            job.late = job.late and placed is not None
            if placed := placed or self.offer(job):
                return placed

    def divert(self, job: Job, *, spill: bool = True) -> bool:
        """Go on to the next pool that is fit, if there is one."""
        if line := self._next_fit(job):
            self.move_to(line, "failover")
            return True
        return spill and self._spill(job)

    def line_to_hedge_in(self, job: Job, tried: Collection[ModelLoad]) -> Line | None:
        if self.line.has_other_than(tried):
            return self.line
        return self._next_fit(job)

    @property
    def has_choice(self) -> bool:
        return bool(self._next) or len(self.line.hosts) > 1

    def move_to(self, line: Line, kind: str | None = None) -> None:
        if line is not self.line:
            self._settle(None)
            self._left += (self.line,)
            self._next = [each for each in self._next if each is not line]
            self.line = line
            line.arrived += 1
            if kind:
                self._placement.retries[line.name, kind] += 1

    def charge(self, host: HostedModel, job: Job, counts: Finish, *, requests: int) -> None:
        if pool := host.pool_of(name := self.line.name):
            self._placement.meter.used(name, pool, job, counts, requests)
        if self._reserved:
            self._settle(counts)

    def end(self, job: Job, first_token_s: float | None, *, answered: bool | None) -> None:
        """`answered` is None where the client left, or made a mistake."""
        if self._reserved:
            self._settle(None)
        if not self._watched or (answered is None and job.purpose != "shadow"):
            return
        meter, name = self._placement.meter, self.line.name
        for line in (*self._left, *(() if answered else (self.line,))):
            meter.tally(name, line.pools[0]).failed += 1
        if answered and not self._left:  # a second pool is not to blame for the time lost before it
            tally = meter.tally(name, self.line.pools[0])
            tally.answered += 1
            for times, at_s in (
                (tally.total, time.monotonic()),
                (tally.first_token, first_token_s),
            ):
                if at_s is not None:
                    bucket = bucket_of(at_s - job.arrived_s)
                    times[bucket] = times.get(bucket, 0) + 1

    def _next_fit(self, job: Job) -> Line | None:
        return next((line for line in self._next if line.can_take(job)), None)

    def _spill(self, job: Job) -> bool:
        for line, cap in (self._caps or {}).items():
            untried = line is not self.line and line not in self._left
            if untried and line.can_take(job) and (usd := cap.reserve(job)) is not None:
                self.move_to(line, "spill")
                self._reserved = cap, usd
                return True
        return False

    def _settle(self, counts: Finish | None) -> None:
        if self._reserved:
            (cap, usd), self._reserved = self._reserved, None
            cap.settle(usd, counts)


def _patience_s(job: Job) -> float:
    limits = job.objectives
    allowed_s = min(limits.first_token_s, limits.total_s) * _PATIENCE if limits else float("inf")
    return job.arrived_s + min(allowed_s, _LONGEST_PATIENCE_S) - time.monotonic()
