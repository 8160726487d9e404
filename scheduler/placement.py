"""Running each model's router on the real clock, over the replicas that are fit to be used."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Collection
from random import Random

from headrace.core.config.gateway import GatewaySettings
from headrace.core.errors import Code, Overloaded, RequestError
from headrace.scheduler.fleet import Fleet
from headrace.scheduler.policy.health import Fault, RetryBudget
from headrace.scheduler.policy.jobs import Job
from headrace.scheduler.policy.lease import Lease
from headrace.scheduler.policy.load import ModelLoad
from headrace.scheduler.policy.router import TICK_S, Refused, Router, Verdicts
from headrace.scheduler.replica import HostedModel

logger = logging.getLogger(__name__)

Placed = tuple[HostedModel, Lease]


class Placement:
    def __init__(self, settings: GatewaySettings, fleet: Fleet) -> None:
        self.retries: Counter[tuple[str, str]] = Counter()
        """By model, and whether each was a retry, a hedge or a resume."""
        self._settings = settings
        self._fleet = fleet
        self._lines: dict[tuple[str, str], Line] = {}
        fleet.on_change = self.refresh

    def configure(self, settings: GatewaySettings) -> None:
        self._settings = settings
        for line in self._lines.values():
            line.router.configure(settings.policy, settings.max_waiting, settings.tenant_shares)

    def waiting(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for (name, _), line in self._lines.items():
            counts[name] += line.router.waiting.count
        return counts

    def line(self, name: str, version: str = "") -> "Line":
        """Of a known model."""
        if (line := self._lines.get((name, version))) is None:
            if version:
                self._fleet.hosts(name, version)  # or clients could invent lines without end
            settings = self._settings
            router = Router(settings.policy, Random(), settings.max_waiting, settings.tenant_shares)
            self._lines[name, version] = line = Line(name, version, router, self._fleet)
            line.refresh()
        return line

    def refresh(self) -> None:
        for line in self._lines.values():
            line.refresh()

    def blame(self, host: HostedModel, fault: Fault, error: RequestError) -> None:
        health, now_s = host.load.health, time.monotonic()
        if fault is Fault.UNREACHED:
            host.replica.mark_down(str(error))
        elif isinstance(error, Overloaded):
            health.resting_until_s = now_s + error.retry_after_s
            asyncio.get_running_loop().call_later(error.retry_after_s + TICK_S, self.refresh)
            self.refresh()
        elif fault in (Fault.SERVER, Fault.LOST) and health.failed(now_s):
            logger.warning(
                "%s on %s is ejected: it keeps failing", host.name, host.replica.spec.name
            )
            self.refresh()


class Line:
    """One model's queue. A job that waits owns a future, which gets its lease or its error."""

    def __init__(self, name: str, version: str, router: Router, fleet: Fleet) -> None:
        self.name = name
        self.router = router
        self.budget = RetryBudget()
        self.hosts: dict[ModelLoad, HostedModel] = {}
        self._version = version
        self._fleet = fleet
        self._ticking = False

    def refresh(self) -> None:
        """If every replica is ejected, the fault may be in how we judge them, so all are used."""
        now_s = time.monotonic()
        awake = [each for each in self._holders() if each.load.health.resting_until_s <= now_s]
        fit = [each for each in awake if not each.load.health.ejected] or awake
        self.hosts = {host.load: host for host in fit}
        self.router.set_replicas(list(self.hosts), now_s)
        if not fit and not self._fleet.expected[self.name]:
            for job in list(self.router.waiting):
                self.router.waiting.remove(job)
                if not job.owner.done():
                    job.owner.set_result(self._absence())

    def has_other_than(self, tried: Collection[ModelLoad]) -> bool:
        return any(load not in tried for load in self.hosts)

    def book(self, host: HostedModel, job: Job) -> Placed:
        return self._placed(host, self.router.book(host.load, job, time.monotonic()))

    def offer(self, job: Job) -> Placed | None:
        """Place a job now if that can be done, as it nearly always can."""
        if not self.hosts and not self._fleet.expected[self.name]:
            raise self._absence()
        if not job.avoid:
            self.budget.earn()
        lease = self.router.place(job, time.monotonic())
        return self._placed(self.hosts[lease.load], lease) if lease else None

    async def wait(self, job: Job) -> Placed:
        job.owner = future = asyncio.get_running_loop().create_future()
        self._deliver(self.router.hold(job, time.monotonic()))
        try:
            result: Placed | RequestError = await future
        except asyncio.CancelledError:
            self.router.waiting.remove(job)
            if future.done() and not future.cancelled() and isinstance(future.result(), tuple):
                future.result()[1].release(time.monotonic())
            raise
        if isinstance(result, RequestError):
            raise result
        return result

    def _holders(self) -> list[HostedModel]:
        hosts = self._fleet.directory.hosts.get(self.name, ())
        return [each for each in hosts if not self._version or self._version in each.versions]

    def _absence(self) -> RequestError:
        if resting := [each.load.health.resting_until_s for each in self._holders()]:
            return Overloaded(
                f"the upstream of {self.name} is busy", max(0, min(resting) - time.monotonic())
            )
        return RequestError(Code.UNAVAILABLE, f"no replica that holds {self.name} is up")

    def _placed(self, host: HostedModel, lease: Lease) -> Placed:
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
