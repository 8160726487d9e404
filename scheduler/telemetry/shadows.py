"""Copies of real requests, sent to a rollout's candidate once the real answer is whole."""

import random
from collections import Counter
from typing import Any

from headrace.core.text.scores import likeness
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.outcome import Outcome
from headrace.scheduler.pipeline.serve import Pipeline
from headrace.scheduler.telemetry.meter import Meter

_MAX_OPEN = 64
_MAX_OPEN_CHARS = 4 << 20
_COMPARED_CHARS = 500
_PATIENCE = 10  # times as long as the real answer took
_MIN_PATIENCE_S = 10.0


class Shadows:
    """Owns the copies that are open."""

    def __init__(self, pipeline: Pipeline, meter: Meter) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()
        """By model, and whether each was sent or dropped."""
        self._pipeline = pipeline
        self._meter = meter
        self._open: dict[_Comparison, int] = {}

    def observe(self, real: Outcome) -> None:
        placement, operation = self._pipeline.placement, real.operation
        split = placement.splits.get(operation.model) if operation else None
        if not (operation and split and split.shadow and split.candidate and real.reader):
            return
        if real.error or real.caller.purpose != "served" or random.random() >= split.shadow:
            return
        model, caller = operation.model, self._copier(real, split.candidate)
        copy = operation.copy_for(caller)
        if copy is None or not placement.allows(model, (split.candidate,), operation.job.needs):
            return
        is_full = (
            len(self._open) >= _MAX_OPEN
            or sum(self._open.values()) + operation.chars > _MAX_OPEN_CHARS
        )
        if is_full or placement.waiting()[model]:
            self.counts[model, "dropped"] += 1
            return
        self.counts[model, "sent"] += 1
        comparison = _Comparison(self._open, self._meter, real.reader.said()[:_COMPARED_CHARS])
        self._open[comparison] = operation.chars
        self._pipeline.serve(model, caller, lambda: copy, comparison)

    def _copier(self, real: Outcome, pool: str) -> Caller:
        now_s = self._pipeline.placement.clock.now()
        return Caller(
            now_s,
            now_s + max(_MIN_PATIENCE_S, _PATIENCE * real.timing.total_s),
            priority="background",
            salt=real.caller.salt,
            inside_only=real.caller.inside_only,
            pool=pool,
            purpose="shadow",
        )


class _Comparison:
    """A copy's listener. Of the two answers, only their agreement is kept."""

    def __init__(self, open_copies: dict["_Comparison", int], meter: Meter, answer: str) -> None:
        self._open_copies = open_copies
        self._meter = meter
        self._answer = answer

    def send(self, pieces: list[Any]) -> None:
        """The outcome has the text."""

    def end(self, outcome: Outcome) -> None:
        del self._open_copies[self]
        if outcome.reader and not outcome.error:
            tally = self._meter.tally(outcome.name, outcome.caller.pool)
            tally.compared += 1
            tally.agreement += likeness(outcome.reader.said()[:_COMPARED_CHARS], [self._answer])
