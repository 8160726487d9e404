"""One request's way through the fleet, in which a replica's fault need not reach the client.

Before anything has been passed on, a failed request starts again elsewhere. A stream whose first
token is far overdue is hedged: it is also sent elsewhere, and the slower call is cancelled. After
that only an answer that can be resumed is tried again.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, Self, TypeVar

from headrace.core.errors import RequestError
from headrace.scheduler.placement import Placement
from headrace.scheduler.policy.health import Fault, classify
from headrace.scheduler.policy.jobs import Job
from headrace.scheduler.policy.lease import Lease
from headrace.scheduler.policy.load import ModelLoad
from headrace.scheduler.replica import HostedModel
from headrace.scheduler.upstreams.calls import Call

Piece = TypeVar("Piece")

_MAX_RETRIES = 4
_MAX_REPLICAS_LOST = 2  # a request that has seen this many die may be what kills them
_HEDGE_AFTER = 4  # times the predicted wait
_MIN_HEDGE_S = 1.0


class _Attempt(Generic[Piece]):
    __slots__ = ("call", "host", "lease")

    def __init__(
        self, host: HostedModel, lease: Lease, start: Callable[[HostedModel], Call[Piece]]
    ) -> None:
        self.host = host
        self.lease = lease
        try:
            self.call = start(host)
        except BaseException:
            lease.release(time.monotonic())
            raise
        host.replica.calls[self.call] = host.name

    def close(self, *, whole: bool = False) -> None:
        self.host.replica.calls.pop(self.call, None)
        self.lease.release(time.monotonic(), self.call.tokens if whole else None)
        self.call.abandon()


class Relay(Generic[Piece]):
    """Use in a `with` block, and `read` until it gives None."""

    def __init__(
        self,
        placement: Placement,
        name: str,
        job: Job,
        start: Callable[[HostedModel], Call[Piece]],
        *,
        resume: Callable[[], Job | None] | None = None,
        version: str = "",
        on: HostedModel | None = None,
    ) -> None:
        """`resume` gives the job for the rest of a broken answer. One that goes `on` a replica
        is never repeated, since it may change that replica's state."""
        self._placement = placement
        self._line = placement.line(name, version)
        self._job = job
        self._start = start
        self._resume = resume
        self._on = on
        self._attempt: _Attempt[Piece] | None = None
        self._answering = False
        self._tried: tuple[ModelLoad, ...] = ()
        self._lost = 0
        self._timer: asyncio.TimerHandle | None = None
        self._hedge: asyncio.Task[None] | None = None
        self._overtaker: tuple[_Attempt[Piece], Piece | None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._stop_hedging()
        if self._attempt:
            self._attempt.close()

    @property
    def host(self) -> HostedModel:
        """The one that is answering."""
        assert self._attempt
        return self._attempt.host

    @property
    def call(self) -> Call[Piece]:
        assert self._attempt
        return self._attempt.call

    async def read(self) -> Piece | None:
        while True:
            attempt = self._attempt or await self._begin()
            try:
                piece = await attempt.call.read()
            except RequestError as error:
                if self._overtaker is None:
                    self._failed(attempt, error)
                    continue
                attempt.close()
                (attempt, piece), self._overtaker = self._overtaker, None
                self._attempt = attempt
            if self._timer:
                self._stop_hedging()
            lease = attempt.lease
            lease.load.health.progress_s = now_s = time.monotonic()
            if piece is None:
                lease.load.health.succeeded()
                attempt.close(whole=True)
            else:
                self._answering = True
                lease.progress(attempt.call.tokens, now_s)
            return piece

    async def _begin(self) -> _Attempt[Piece]:
        job, line = self._job, self._line
        host, lease = (
            line.book(self._on, job) if self._on else line.offer(job) or await line.wait(job)
        )
        self._attempt = attempt = _Attempt(host, lease, self._start)
        if job.streams and not self._on and len(line.hosts) > 1 and lease.load.pace.costs.measured:
            predicted_s = lease.load.pace.prefilled_s - time.monotonic()
            delay_s = max(_MIN_HEDGE_S, _HEDGE_AFTER * predicted_s)
            self._timer = asyncio.get_running_loop().call_later(
                delay_s, self._start_hedging, attempt
            )
        return attempt

    def _failed(self, attempt: _Attempt[Piece], error: RequestError) -> None:
        """Get ready for another try, or raise."""
        self._stop_hedging()
        attempt.close()
        self._attempt = None
        fault = classify(error)
        self._placement.blame(attempt.host, fault, error)
        self._tried += (attempt.lease.load,)
        self._lost += fault is Fault.LOST
        job: Job | None = self._job
        if self._answering:
            job = self._resume() if self._resume else None
        if job is None or not self._may_retry(fault):
            raise error
        self._job = replace(job, avoid=self._tried, late=job.late and not self._answering)
        self._placement.retries[self._line.name, "resume" if self._answering else "retry"] += 1

    def _may_retry(self, fault: Fault) -> bool:
        if self._on or fault is Fault.CLIENT or self._lost >= _MAX_REPLICAS_LOST:
            return False
        if len(self._tried) > _MAX_RETRIES or not self._line.has_other_than(self._tried):
            return False
        # What a dead replica held has to go somewhere, and adds no load by doing so.
        return fault in (Fault.LOST, Fault.UNREACHED) or self._line.budget.spend(time.monotonic())

    def _start_hedging(self, first: _Attempt[Piece]) -> None:
        tried = (*self._tried, first.lease.load)
        if self._line.has_other_than(tried) and self._line.budget.spend(time.monotonic()):
            self._placement.retries[self._line.name, "hedge"] += 1
            job = replace(self._job, arrived_s=time.monotonic(), avoid=tried, late=False)
            self._hedge = asyncio.create_task(self._race(first, job))

    async def _race(self, first: _Attempt[Piece], job: Job) -> None:
        second = None
        try:
            second = _Attempt(*(self._line.offer(job) or await self._line.wait(job)), self._start)
            self._overtaker = second, await second.call.read()
            second = None
            first.call.abandon("another replica answered first")
        except RequestError:
            pass  # the first call may still answer
        finally:
            if second:
                second.close()

    def _stop_hedging(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._hedge:
            self._hedge.cancel()
        if self._overtaker:
            self._overtaker[0].close()
        self._timer = self._hedge = self._overtaker = None
