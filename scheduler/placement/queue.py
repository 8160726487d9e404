"""Running one router on the real clock, over the replicas that are fit to be used."""

import asyncio
import time
from collections.abc import Callable, Collection

from headrace.core.errors import Code, Overloaded, RequestError
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.fleet.replica import HostedModel
from headrace.scheduler.policy.groups import PoolGroup
from headrace.scheduler.policy.health import RetryBudget
from headrace.scheduler.policy.jobs import Job
from headrace.scheduler.policy.lease import Lease
from headrace.scheduler.policy.load import ModelLoad
from headrace.scheduler.policy.router import TICK_S, Refused, Router, Verdicts

Placed = tuple[HostedModel, Lease]


class Line:
    """One group's queue. A job that waits owns a future, which gets its lease or its error."""

    def __init__(
        self, name: str, version: str, pools: PoolGroup, router: Router, fleet: Fleet
    ) -> None:
        """No `pools` is every replica that holds the model."""
        self.name = name
        self.pools = pools
        self.is_fit = False
        self.arrived = self.placed = 0
        self.router = router
        self.budget = RetryBudget()
        self.hosts: dict[ModelLoad, HostedModel] = {}
        self._version = version
        self._fleet = fleet
        self._ticking = False

    def refresh(self) -> None:
        """If every replica is ejected, the fault may be in how we judge them, so all are used."""
        now_s = time.monotonic()
        awake = [each for each in self.holders() if each.load.health.resting_until_s <= now_s]
        fit = [each for each in awake if not each.load.health.ejected]
        self.is_fit, fit = bool(fit), fit or awake
        self.hosts = {host.load: host for host in fit}
        self.router.set_replicas(list(self.hosts), now_s)
        if not fit and not self._fleet.expected[self.name]:
            for job in list(self.router.waiting):
                self.router.waiting.remove(job)
                if not job.owner.done():
                    job.owner.set_result(self._absence())

    def can_take(self, job: Job) -> bool:
        return self.is_fit and (
            not job.needs_tokens or any(each.takes_tensors for each in self.hosts)
        )

    def has_other_than(self, tried: Collection[ModelLoad]) -> bool:
        return any(load not in tried for load in self.hosts)

    def book(self, host: HostedModel, job: Job) -> Placed:
        return self._placed(host, self.router.book(host.load, job, time.monotonic()))

    def offer(self, job: Job) -> Placed | None:
        """Place a job now if that can be done, as it nearly always can."""
        if not job.avoid:
            self.budget.earn()
        lease = self.router.place(job, time.monotonic())
        return self._placed(self.hosts[lease.load], lease) if lease else None

    async def wait(
        self, job: Job, patience: tuple[float, Callable[[], bool]] | None = None
    ) -> Placed | None:
        """After some seconds, `patience` is asked whether the job is leaving. That gives None."""
        if not self.hosts and not self._fleet.expected[self.name]:
            raise self._absence()
        loop = asyncio.get_running_loop()
        job.owner = future = loop.create_future()
        self._deliver(self.router.hold(job, time.monotonic()))
        timer = loop.call_later(patience[0], self._leave, job, patience[1]) if patience else None
        try:
            result: Placed | RequestError | None = await future
        except asyncio.CancelledError:
            self.router.waiting.remove(job)
            if future.done() and not future.cancelled() and isinstance(future.result(), tuple):
                future.result()[1].release(time.monotonic())
            raise
        finally:
            if timer:
                timer.cancel()
        if isinstance(result, RequestError):
            raise result
        return result

    def holders(self) -> list[HostedModel]:
        hosts = self._fleet.directory.hosts.get(self.name, ())
        return [
            each
            for each in hosts
            if (not self._version or self._version in each.versions)
            and (not self.pools or each.pool_of(self.name) in self.pools)
        ]

    def _leave(self, job: Job, leaves: Callable[[], bool]) -> None:
        if not job.owner.done() and leaves():
            self.router.waiting.remove(job)
            job.owner.set_result(None)

    def _absence(self) -> RequestError:
        if resting := [each.load.health.resting_until_s for each in self.holders()]:
            return Overloaded(
                f"the upstream of {self.name} is busy", max(0, min(resting) - time.monotonic())
            )
        return RequestError(Code.UNAVAILABLE, f"no replica that holds {self.name} is up")

    def _placed(self, host: HostedModel, lease: Lease) -> Placed:
        self.placed += 1
        self._fleet.placed[host.replica.spec.name, host.name] += 1
        return host, lease

    def _deliver(self, verdicts: Verdicts) -> None:
        for job, verdict in verdicts:
            if isinstance(verdict, Refused):
                if not job.owner.done():
                    job.owner.set_result(self._error(verdict))
            elif job.owner.done():  # it was cancelled a moment ago
                verdict.release(time.monotonic())
            else:
                job.owner.set_result(self._placed(self.hosts[verdict.load], verdict))
        if self.router.waiting.count and not self._ticking:
            self._ticking = True
            asyncio.get_running_loop().call_later(TICK_S, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        self._deliver(self.router.pump(time.monotonic()))

    def _error(self, refused: Refused) -> RequestError:
        if refused.reason == "deadline":
            return RequestError(
                Code.DEADLINE_EXCEEDED, f"{self.name} had no room before the deadline"
            )
        problem = (
            "has a full queue"
            if refused.reason == "full"
            else "cannot answer within its objectives"
        )
        return Overloaded(f"{self.name} {problem}", refused.retry_after_s)
