"""One request's way through the fleet, in which a replica's fault need not reach the client.

Before anything has been passed on, a failed request starts again, in its pool or in the next.
A stream whose first token is far overdue is hedged: it is also sent elsewhere, and the slower call
is cancelled. After that only an answer that can be resumed is tried again.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, Self, TypeVar

from headrace.core.errors import Code, RequestError
from headrace.core.requests import Finish
from headrace.scheduler.fleet.replica import HostedModel
from headrace.scheduler.placement.pools import Placement
from headrace.scheduler.placement.queue import Line
from headrace.scheduler.policy.health import Fault, classify
from headrace.scheduler.policy.jobs import Job
from headrace.scheduler.policy.lease import Lease
from headrace.scheduler.policy.load import ModelLoad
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
        if self.host.replica.calls.pop(self.call, None):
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
        self.course = placement.course(name, job, version)
        self.counts: Finish | None = None
        """Set it before the block ends, or the tokens are estimated."""
        self._job = self._first_job = job
        self._start = start
        self._resume = resume
        self._on = on
        self._attempt: _Attempt[Piece] | None = None
        self._first_piece_s: float | None = None
        self._tried: tuple[ModelLoad, ...] = ()
        self._lost = 0
        self._timer: asyncio.TimerHandle | None = None
        self._hedge: asyncio.Task[None] | None = None
        self._overtaker: tuple[Line, _Attempt[Piece], Piece | None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._timer:
            self._stop_hedging()
        if attempt := self._attempt:
            attempt.close()
            counts = self.counts or self._estimate(attempt)
            self.course.charge(attempt.host, self._job, counts, requests=1)
        answered = True if error is None else False if _is_the_pools(error) else None
        job = self._first_job
        self.course.end(job, self._first_piece_s if job.streams else None, answered=answered)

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
                self.course.charge(attempt.host, self._job, self._estimate(attempt), requests=0)
                (line, attempt, piece), self._overtaker = self._overtaker, None
                self._attempt = attempt
                self.course.move_to(line)
            if self._timer:
                self._stop_hedging()
            lease = attempt.lease
            lease.load.health.progress_s = now_s = time.monotonic()
            if piece is None:
                lease.load.health.succeeded()
                attempt.close(whole=True)
            else:
                self._first_piece_s = self._first_piece_s or now_s
                lease.progress(attempt.call.tokens, now_s)
            return piece

    async def _begin(self) -> _Attempt[Piece]:
        job, course = self._job, self.course
        if self._on:
            host, lease = course.line.book(self._on, job)
        else:
            host, lease = course.offer(job) or await course.wait(job)
        self._attempt = attempt = _Attempt(host, lease, self._start)
        if job.streams and not self._on and course.has_choice and lease.load.pace.costs.measured:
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
        if answering := self._first_piece_s is not None:
            self.course.charge(attempt.host, self._job, self._estimate(attempt), requests=0)
            job = self._resume() if self._resume else None
        if job is None or not self._finds_another_place(job, attempt.host, fault, error):
            raise error
        self._job = replace(job, avoid=self._tried, late=job.late and not answering)
        if answering:
            self._placement.retries[self.course.line.name, "resume"] += 1

    def _finds_another_place(
        self, job: Job, host: HostedModel, fault: Fault, error: RequestError
    ) -> bool:
        if self._on or self._lost >= _MAX_REPLICAS_LOST or len(self._tried) > _MAX_RETRIES:
            return False
        if fault is Fault.CLIENT:  # what one vendor refuses, another pool may well answer
            is_refusal = host.speaks_openai and error.code is not Code.DEADLINE_EXCEEDED
            return is_refusal and self.course.divert(job, spill=False)
        line = self.course.line
        # What a dead replica held has to go somewhere, and adds no load by doing so.
        if line.has_other_than(self._tried) and (
            fault in (Fault.LOST, Fault.UNREACHED) or line.budget.spend(time.monotonic())
        ):
            self._placement.retries[line.name, "retry"] += self._first_piece_s is None
            return True
        return self.course.divert(job)

    def _estimate(self, attempt: _Attempt[Piece]) -> Finish:
        return Finish("stop", self._job.prompt_tokens, attempt.call.tokens, estimated=True)

    def _start_hedging(self, first: _Attempt[Piece]) -> None:
        tried = (*self._tried, first.lease.load)
        if (line := self.course.line_to_hedge_in(self._job, tried)) and line.budget.spend(
            time.monotonic()
        ):
            self._placement.retries[line.name, "hedge"] += 1
            job = replace(self._job, arrived_s=time.monotonic(), avoid=tried, late=False)
            self._hedge = asyncio.create_task(self._race(first, line, job))

    async def _race(self, first: _Attempt[Piece], line: Line, job: Job) -> None:
        second = None
        try:
            placed = line.offer(job) or await line.wait(job)
            assert placed
            second = _Attempt(*placed, self._start)
            self._overtaker = line, second, await second.call.read()
            second = None
            first.call.abandon("another replica answered first")
        except RequestError:
            pass  # the first call may still answer
        finally:
            if second:
                second.close()
                self.course.charge(second.host, job, self._estimate(second), requests=0)

    def _stop_hedging(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._hedge:
            self._hedge.cancel()
        if self._overtaker:
            self._overtaker[1].close()
        self._timer = self._hedge = self._overtaker = None


def _is_the_pools(error: BaseException) -> bool:
    """A refusal that no other pool proved wrong may be the client's fault. A timeout is not."""
    if not isinstance(error, RequestError):
        return False
    return error.code is Code.DEADLINE_EXCEEDED or classify(error) is not Fault.CLIENT
