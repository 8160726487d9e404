"""Judging a candidate pool against the control, from what both did over the same period.

A guardrail has passed once the candidate is surely within its limit, and is breached once it is
surely more than half way there. The two overlap, so that evidence ends in one or the other.
"""

import enum
from dataclasses import dataclass

from pydantic import BaseModel, Field

from headrace.control.rollouts.sequential import Drops, Interval, quantile, rate
from headrace.scheduler.telemetry.reports import Histogram, Tally

_SLACK_S = 0.01  # nobody would notice less, whatever the ratio


class Limits(BaseModel, frozen=True):
    extra_errors: float = 0.01
    latency_ratio: float = 1.5


class Evidence(BaseModel):
    control: Tally = Field(default_factory=Tally)
    candidate: Tally = Field(default_factory=Tally)

    def add(self, other: "Evidence") -> None:
        self.control.add(other.control)
        self.candidate.add(other.candidate)


class Verdict(enum.StrEnum):
    PASSED = enum.auto()
    OPEN = enum.auto()
    BREACHED = enum.auto()


@dataclass(frozen=True, slots=True)
class Finding:
    name: str
    control: Interval | None
    candidate: Interval
    verdict: Verdict
    unit: str = "%"
    must_pass: bool = True

    def show(self, value: float) -> str:
        return f"{value:.2%}" if self.unit == "%" else f"{value * 1000:.0f} ms"

    def __str__(self) -> str:
        against = f" against {self.show(self.control.value)}" if self.control else ""
        return f"{self.name}: {self.show(self.candidate.value)}{against}"


def judge(evidence: Evidence, limits: Limits) -> list[Finding]:
    """A median shows a slowdown long before a P99 can, so it may breach, but need not pass."""
    ours, theirs = evidence.control, evidence.candidate
    findings = [_errors(ours, theirs, limits)]
    series = [("whole answer", ours.total, theirs.total)]
    if ours.first_token and theirs.first_token:
        series.append(("first token", ours.first_token, theirs.first_token))
    for name, control, candidate in series:
        findings += [_latency(name, control, candidate, share, limits) for share in (0.5, 0.99)]
    return findings


def judge_quality(drops: Drops) -> Finding:
    verdict = _verdict(drops.is_worse, drops.is_no_worse and not drops.is_suspect)
    return Finding("drop in quality", None, drops.mean, verdict)


def _errors(ours: Tally, theirs: Tally, limits: Limits) -> Finding:
    control, candidate = (rate(each.failed, each.failed + each.answered) for each in (ours, theirs))
    verdict = _verdict(
        candidate.low - control.high > limits.extra_errors / 2,
        candidate.high - control.low < limits.extra_errors and ours.answered > 0,
    )
    return Finding("errors", control, candidate, verdict)


def _latency(
    name: str, ours: Histogram, theirs: Histogram, share: float, limits: Limits
) -> Finding:
    control, candidate = quantile(ours, share), quantile(theirs, share)
    verdict = _verdict(
        candidate.low > control.high * (1 + limits.latency_ratio) / 2 + _SLACK_S,
        candidate.high < control.low * limits.latency_ratio + _SLACK_S,
    )
    must_pass = (name, share) == ("whole answer", 0.99)
    return Finding(f"{name}, P{share * 100:.0f}", control, candidate, verdict, "s", must_pass)


def _verdict(breached: bool, passed: bool) -> Verdict:
    return Verdict.BREACHED if breached else Verdict.PASSED if passed else Verdict.OPEN
