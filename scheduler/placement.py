"""Running each model's router on the real clock, and holding a request's lease while it lasts."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from random import Random

from headrace.core.config.schema import GatewaySettings
from headrace.core.errors import Code, Overloaded, RequestError
from headrace.scheduler.fleet import Fleet
from headrace.scheduler.policy.jobs import Job
from headrace.scheduler.policy.lease import Lease
from headrace.scheduler.policy.load import ModelLoad
from headrace.scheduler.policy.router import TICK_S, Refused, Router, Verdicts
from headrace.scheduler.replica import HostedModel
from headrace.scheduler.upstreams.triton import Unreachable

Placed = tuple[HostedModel, Lease]


class Placement:
    def __init__(self, settings: GatewaySettings, fleet: Fleet) -> None:
        self._settings = settings
        self._fleet = fleet
        self._lines: dict[tuple[str, str], _Line] = {}
        fleet.on_change = self._refresh

    def waiting(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for (name, _), line in self._lines.items():
            counts[name] += line.router.waiting.count
        return counts

    @asynccontextmanager
    async def place(
        self, name: str, job: Job, version: str = "", on: HostedModel | None = None
    ) -> AsyncIterator[Placed]:
        """Wait for a replica that holds a known model, unless the job has to go `on` one."""
        if on is None and (version or not self._fleet.expected[name]):
            self._fleet.hosts(name, version)  # which raises if there is none
        line = self._lines.get((name, version)) or self._open(name, version)
        host, lease = (
            (on, line.router.book(on.load, job, time.monotonic())) if on else await line.place(job)
        )
        self._fleet.placed[host.replica.spec.name, host.name] += 1
        try:
            yield host, lease
        except Unreachable as error:
            host.replica.mark_down(str(error))
            raise
        finally:
            lease.release(time.monotonic())

    def _open(self, name: str, version: str) -> "_Line":
        settings = self._settings
        router = Router(settings.policy, Random(), settings.max_waiting, settings.tenant_shares)
        self._lines[name, version] = line = _Line(name, router)
        self._refresh()
        return line

    def _refresh(self) -> None:
        for (name, version), line in self._lines.items():
            hosts = self._fleet.directory.hosts.get(name, ())
            line.set_hosts([each for each in hosts if not version or version in each.versions])
            if not line.hosts and not self._fleet.expected[name]:
                line.fail_all(RequestError(Code.UNAVAILABLE, f"no replica that holds {name} is up"))


class _Line:
    """A job that waits has a future as its owner. It gets its lease, or an error as a value."""

    def __init__(self, name: str, router: Router) -> None:
        self.router = router
        self.hosts: dict[ModelLoad, HostedModel] = {}
        self._name = name
        self._ticking = False

    def set_hosts(self, hosts: list[HostedModel]) -> None:
        self.hosts = {host.load: host for host in hosts}
        self.router.set_replicas(list(self.hosts), time.monotonic())

    async def place(self, job: Job) -> Placed:
        job.owner = future = asyncio.get_running_loop().create_future()
        self._deliver(self.router.submit(job, time.monotonic()))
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

    def fail_all(self, error: RequestError) -> None:
        for job in list(self.router.waiting):
            self.router.waiting.remove(job)
            if not job.owner.done():
                job.owner.set_result(error)

    def _deliver(self, verdicts: Verdicts) -> None:
        for job, verdict in verdicts:
            if isinstance(verdict, Refused):
                if not job.owner.done():
                    job.owner.set_result(self._error(verdict))
            elif job.owner.done():  # it was cancelled a moment ago
                verdict.release(time.monotonic())
            else:
                job.owner.set_result((self.hosts[verdict.load], verdict))
        if self.router.waiting.count and not self._ticking:
            self._ticking = True
            asyncio.get_running_loop().call_later(TICK_S, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        self._deliver(self.router.pump(time.monotonic()))

    def _error(self, refused: Refused) -> RequestError:
        if refused.reason == "deadline":
            return RequestError(
                Code.DEADLINE_EXCEEDED, f"{self._name} had no room before the deadline"
            )
        problem = (
            "has a full queue"
            if refused.reason == "full"
            else "cannot answer within its objectives"
        )
        return Overloaded(f"{self._name} {problem}", refused.retry_after_s)
