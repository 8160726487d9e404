"""Whose request it is, and how long it has."""

import time
from dataclasses import dataclass

from headrace.core.names import Priority
from headrace.scheduler.policy.jobs import Job


@dataclass(frozen=True, slots=True)
class Caller:
    """Times are those of `time.monotonic`."""

    arrived_s: float
    deadline_s: float
    tenant: str = ""
    priority: Priority | None = None

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.arrived_s

    def job(self, prompt_tokens: int, *, streams: bool) -> Job:
        return Job(
            self.arrived_s,
            prompt_tokens,
            streams=streams,
            tenant=self.tenant,
            priority=self.priority or "interactive",
            deadline_s=self.deadline_s,
        )
