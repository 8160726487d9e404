"""Copies of real requests, sent to a rollout's candidate once the real answer is whole."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

from headrace.core.errors import RequestError
from headrace.core.text.scores import likeness
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.placement.pools import Placement
from headrace.scheduler.policy.jobs import Job

_MAX_OPEN = 64
_MAX_OPEN_CHARS = 4 << 20
_COMPARED_CHARS = 500
_PATIENCE = 10  # times as long as the real answer took
_MIN_PATIENCE_S = 10.0

Ask = Callable[[Caller], Awaitable[str]]


class Shadows:
    def __init__(self, placement: Placement) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()
        """By model, and whether each was sent or dropped."""
        self._placement = placement
        self._open: dict[asyncio.Task[None], int] = {}

    def sample(self, model: str, job: Job) -> str | None:
        """The pool that this request is to be copied to, if any."""
        split = self._placement.split.get(model)
        if not (split and split.shadow and split.candidate) or job.pool:
            return None
        allowed = self._placement.allows(model, (split.candidate,), job)
        return split.candidate if allowed and random.random() < split.shadow else None

    def send(self, model: str, pool: str, real: Caller, chars: int, answer: str, ask: Ask) -> None:
        if (
            len(self._open) >= _MAX_OPEN
            or sum(self._open.values()) + chars > _MAX_OPEN_CHARS
            or self._placement.waiting()[model]
        ):
            self.counts[model, "dropped"] += 1
            return
        self.counts[model, "sent"] += 1
        now_s = time.monotonic()
        deadline_s = now_s + max(_MIN_PATIENCE_S, _PATIENCE * real.elapsed_s)
        caller = Caller(
            now_s, deadline_s, priority="background", salt=real.salt, pool=pool, purpose="shadow"
        )
        task = asyncio.create_task(self._compare(model, caller, answer[:_COMPARED_CHARS], ask))
        self._open[task] = chars
        task.add_done_callback(self._open.pop)

    def stop(self) -> None:
        for task in self._open:
            task.cancel()

    async def _compare(self, model: str, caller: Caller, answer: str, ask: Ask) -> None:
        with suppress(RequestError):  # its course has counted that
            copy = await ask(caller)
            tally = self._placement.meter.tally(model, caller.pool)
            tally.compared += 1
            tally.agreement += likeness(copy[:_COMPARED_CHARS], [answer])
