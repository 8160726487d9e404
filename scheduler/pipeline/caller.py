"""Whose request it is, and how long it has."""

import time
from dataclasses import dataclass

from headrace.core.names import Priority
from headrace.scheduler.access.gate import Grant
from headrace.scheduler.policy.jobs import Job, Purpose


@dataclass(slots=True)
class Caller:
    """Times are those of `time.monotonic`."""

    arrived_s: float
    deadline_s: float
    request_id: str = ""
    grant: Grant | None = None
    """None where the gateway has no keys."""
    traceparent: str | None = None
    tenant: str = ""
    priority: Priority | None = None
    salt: str = ""
    """Not empty where this tenant's prompts must not meet another's in a prefix cache."""
    session: str = ""
    inside_only: bool = False
    pool: str = ""
    purpose: Purpose = "served"

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.arrived_s

    def charge(self, tokens: int) -> None:
        if self.grant:
            self.grant.charge(tokens)

    def job(self, prompt_tokens: int, *, streams: bool) -> Job:
        job = Job(self.arrived_s, prompt_tokens, streams=streams, deadline_s=self.deadline_s)
        job.tenant, job.priority = self.tenant, self.priority or "interactive"
        job.session, job.inside_only = self.session, self.inside_only
        job.pool, job.purpose = self.pool, self.purpose
        return job
