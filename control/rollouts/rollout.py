"""One rollout: a shadow, then rising shares, each held until its guardrails have passed."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, Field

from headrace.control.rollouts.guardrails import (
    Evidence,
    Finding,
    Limits,
    Verdict,
    judge,
    judge_quality,
)
from headrace.control.rollouts.sequential import Drops
from headrace.scheduler.telemetry.reports import Tally

# A fault that begins late in a stage would drown in the stage's totals, so the last few slices of
# time are judged alone too.
_SLICE_S = 5
_WINDOWS = (2, 5, 24)


class Stage(BaseModel):
    share: float
    """0 is the shadow."""
    began_s: float | None = None
    evidence: Evidence = Field(default_factory=Evidence)
    quality: Drops = Field(default_factory=Drops)

    @property
    def name(self) -> str:
        return f"{self.share * 100:g}%" if self.share else "shadow"


class Rollout(BaseModel):
    candidate: str
    control: list[str]
    stages: list[Stage]
    """The last has all the traffic, and reaching it completes the rollout."""
    shadow: float = 0.1
    hold_s: float = 300
    limits: Limits = Limits()
    judges_quality: bool = True
    state: Literal["running", "paused", "completed", "rolled back", "aborted"] = "running"
    reason: str = ""
    at: int = 0
    slices: dict[int, Evidence] = {}

    @property
    def is_active(self) -> bool:
        return self.state in ("running", "paused")

    @property
    def stage(self) -> Stage:
        return self.stages[self.at]

    def observe(self, tallies: Mapping[str, Tally], start_s: float, now_s: float) -> None:
        """`tallies` are by pool, and were counted from `start_s`."""
        if self.stage.began_s is None or start_s < self.stage.began_s:
            return
        seen = Evidence()
        for pool, tally in tallies.items():
            if pool == self.candidate:
                seen.candidate.add(tally)
            elif pool in self.control:
                seen.control.add(tally)
        self.stage.evidence.add(seen)
        self.slices.setdefault(int(now_s // _SLICE_S), Evidence()).add(seen)

    def findings(self, stage: Stage) -> list[Finding]:
        quality = [judge_quality(stage.quality)] if self.judges_quality else []
        return [*judge(stage.evidence, self.limits), *quality]

    def awaited(self) -> list[str]:
        """The guardrails that have yet to pass in this stage."""
        findings = self.findings(self.stage)
        return [each.name for each in findings if each.must_pass and each.verdict != Verdict.PASSED]

    def breach(self, now_s: float) -> Finding | None:
        current = int(now_s // _SLICE_S)
        self.slices = {at: each for at, each in self.slices.items() if at >= current - _WINDOWS[-1]}
        findings, recent = self.findings(self.stage), Evidence()
        for age in range(_WINDOWS[-1] + 1):
            if seen := self.slices.get(current - age):
                recent.add(seen)
            if age in _WINDOWS:
                findings += judge(recent, self.limits)
        return next((each for each in findings if each.verdict == Verdict.BREACHED), None)

    def is_due(self, now_s: float) -> bool:
        held = now_s - (self.stage.began_s or now_s) >= self.hold_s
        return self.state == "running" and held and not self.awaited()

    def advance(self, now_s: float) -> None:
        suspicion = self.stage.quality.worse
        self.at += 1
        self.stage.began_s, self.stage.quality.worse, self.slices = now_s, suspicion, {}
        self.state = "completed" if self.at == len(self.stages) - 1 else "running"
