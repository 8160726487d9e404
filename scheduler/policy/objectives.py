"""Whether an answer came in time."""

from dataclasses import dataclass

from headrace.core.config.sections import Objectives
from headrace.scheduler.policy.costs import Costs, Lengths
from headrace.scheduler.policy.jobs import Job

# A short answer gets the time of a few more tokens, or one hiccup would fail it.
GRACE_TOKENS = 4
FIRST_SLACK_TOKENS = GRACE_TOKENS + 2
"""So the second token may come this many tokens' time after the first."""
# A long prompt cannot be quick, so its first token gets twice its prefill on an idle replica too.
PREFILLS_ALLOWED = 2
_MIN_WAIT_SHARE = 0.25


@dataclass(slots=True)
class Timing:
    """One answer's times, from its request's arrival. One that comes whole has no first token."""

    streamed: bool
    first_token_s: float | None = None
    total_s: float = 0.0
    tokens: int = 0

    def record(self, tokens: int, elapsed_s: float) -> None:
        if self.streamed and self.first_token_s is None:
            self.first_token_s = elapsed_s
        self.total_s = elapsed_s
        self.tokens += tokens

    @property
    def per_token_s(self) -> float | None:
        if self.first_token_s is None or self.tokens < 2:
            return None
        return (self.total_s - self.first_token_s) / (self.tokens - 1)

    def meets(self, objectives: Objectives, idle_prefill_s: float) -> bool:
        first_s = objectives.first_token_s + PREFILLS_ALLOWED * idle_prefill_s
        rest_s = objectives.per_token_s * (self.tokens + GRACE_TOKENS)
        if self.total_s > objectives.total_s:
            return False
        if self.first_token_s is None:
            return self.total_s <= first_s + rest_s
        return self.first_token_s <= first_s and self.total_s - self.first_token_s <= rest_s


def first_token_due_s(job: Job, costs: Costs, lengths: Lengths) -> float:
    """The latest first token that still lets a job meet its objectives."""
    objectives = job.objectives
    assert objectives
    idle_s = costs.idle_prefill_s(job.prompt_tokens)
    allowed_s = objectives.first_token_s + PREFILLS_ALLOWED * idle_s
    if objectives.total_ms:
        decoding_s = min(job.max_tokens, lengths.long) * costs.mean_step_s
        # Until both are measured that is a guess, which must not make every request late.
        spare_s = max(objectives.total_s - decoding_s, objectives.total_s * _MIN_WAIT_SHARE)
        allowed_s = min(allowed_s, spare_s)
    return job.arrived_s + allowed_s
