"""One request's way over its model's pools: where it is, and where it may go next."""

from typing import Literal

from headrace.core.errors import Code, RequestError
from headrace.core.requests import Usage
from headrace.scheduler.placement.clock import Timer
from headrace.scheduler.placement.pools import Choices, Placement
from headrace.scheduler.placement.queue import Placed, PoolQueue, Waiter
from headrace.scheduler.placement.spill import SpillCap
from headrace.scheduler.policy.jobs import Job
from headrace.scheduler.policy.router import TICK_S

Move = Literal["failover", "spill"]

_PATIENCE = 0.25  # of the time to a first token: the rest is left for the pool that it spills to
_LONGEST_PATIENCE_S = 1.0


class PoolPlan:
    """Owns the request's place in a queue, and the money that it has reserved for spilling."""

    __slots__ = (
        "_choices",
        "_placement",
        "_reserved_usd",
        "_spilled",
        "_timer",
        "_version",
        "_waiting",
        "left",
        "moves",
        "queue",
    )

    def __init__(self, placement: Placement, name: str, job: Job) -> None:
        self._placement = placement
        self._version = placement.version
        self._choices = placement.choices(name, job)
        self.queue = self._choices.queues[0]
        self.queue.arrive()
        self.left: tuple[PoolQueue, ...] = ()
        """The queues that could not serve it."""
        self.moves: tuple[Move, ...] = ()
        self._waiting: tuple[Job, Waiter] | None = None
        self._timer: Timer | None = None
        self._spilled: tuple[PoolQueue, SpillCap] | None = None
        self._reserved_usd = 0.0
        if job.follows_a_part and (cap := placement.spill_cap(name, job.pool)):
            self._spilled = self.queue, cap

    @property
    def is_watched(self) -> bool:
        return self._choices.is_watched

    @property
    def is_allowed(self) -> bool:
        """Whether the request may still be sent to its present pool."""
        return self.queue in self._choices.queues or self.queue in self._choices.spill

    @property
    def has_choice(self) -> bool:
        return len(self._choices.queues) > 1 or len(self.queue.hosts) > 1

    def place(self, job: Job, waiter: Waiter) -> None:
        """Tell `waiter` of a replica, or of why there is none, now or later."""
        choices = self._choices
        if (len(choices.queues) > 1 or choices.spill) and not self.queue.can_take(job):
            self.fail_over(job)
        if placed := self.queue.offer(job):
            waiter.placed(placed)
            return
        self._waiting = job, waiter
        if choices.spill and job.priority != "background":
            clock = self._placement.clock
            self._timer = clock.call_later(_spill_time_s(job) - clock.now(), self._lose_patience)
        self.queue.hold(job, self)

    def placed(self, placed: Placed) -> None:
        self._stop_waiting()[1].placed(placed)

    def turned_away(self, error: RequestError) -> None:
        job, waiter = self._stop_waiting()
        has_moved = self.follow_changes(job)
        if has_moved or (error.code is not Code.DEADLINE_EXCEEDED and self.fail_over(job)):
            job.late = False
            self.place(job, waiter)
        else:
            waiter.turned_away(error)

    def follow_changes(self, job: Job) -> bool:
        """After a reload or new weights, choose again. Says whether that has moved the request."""
        self._choose_again(job)
        if self.is_allowed or not self._choices.queues:
            return False
        self.queue = self._choices.queues[0]
        self.queue.arrive()
        return True

    def fail_over(self, job: Job, *, may_spill: bool = True) -> bool:
        """Go on to the next pool that is fit, if there is one."""
        if queue := self._next_fit(job):
            self.move_to(queue)
            self.moves += ("failover",)
            return True
        return may_spill and self._spill(job)

    def queue_to_hedge_in(self, job: Job) -> PoolQueue | None:
        self._choose_again(job)
        return self.queue if self.is_allowed and self.queue.can_take(job) else self._next_fit(job)

    def move_to(self, queue: PoolQueue) -> None:
        if queue is not self.queue:
            self.left += (self.queue,)
            self.queue = queue
            queue.arrive()

    def spent(self, queue: PoolQueue, usage: Usage) -> None:
        if self._spilled and self._spilled[0] is queue:
            self._spilled[1].settle(self._reserved_usd, usage)
            self._reserved_usd = 0.0

    def close(self) -> None:
        if self._waiting:
            self.queue.withdraw(self._stop_waiting()[0])
        self._give_back()

    def _stop_waiting(self) -> tuple[Job, Waiter]:
        waiting, self._waiting = self._waiting, None
        assert waiting
        if self._timer:
            self._timer.cancel()
            self._timer = None
        return waiting

    def _lose_patience(self) -> None:
        assert self._waiting
        (job, waiter), home = self._waiting, self.queue
        if home.router.is_asking(job):  # there may well be room at home
            self._timer = self._placement.clock.call_later(TICK_S, self._lose_patience)
            return
        self._choose_again(job)
        if self._spill(job):
            home.withdraw(self._stop_waiting()[0])
            job.late = False
            self.place(job, waiter)

    def _choose_again(self, job: Job) -> None:
        placement = self._placement
        if self._version == placement.version:
            return
        self._version = placement.version
        try:
            self._choices = placement.choices(self.queue.name, job)
        except RequestError:
            self._choices = Choices((), {}, is_watched=False)

    def _next_fit(self, job: Job) -> PoolQueue | None:
        return next((each for each in self._choices.queues if self._is_open(each, job)), None)

    def _is_open(self, queue: PoolQueue, job: Job) -> bool:
        return queue is not self.queue and queue not in self.left and queue.can_take(job)

    def _spill(self, job: Job) -> bool:
        for queue, cap in self._choices.spill.items():
            if not self._is_open(queue, job):
                continue
            if (usd := cap.reserve(job.as_in(queue.pools[0]))) is not None:
                self._give_back()
                self.move_to(queue)
                self.moves += ("spill",)
                self._spilled, self._reserved_usd = (queue, cap), usd
                return True
        return False

    def _give_back(self) -> None:
        if self._spilled and self._reserved_usd:
            self._spilled[1].settle(self._reserved_usd, None)
            self._reserved_usd = 0.0


def _spill_time_s(job: Job) -> float:
    return job.arrived_s + min(job.first_token_allowed_s * _PATIENCE, _LONGEST_PATIENCE_S)
