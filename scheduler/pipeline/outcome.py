"""The one record in which every request ends. All that counts or judges requests reads it."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from headrace.core.errors import RequestError
from headrace.core.requests import Usage
from headrace.scheduler.fleet.origins import Origin
from headrace.scheduler.fleet.replica import HostedModel
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.operation import AT_ONCE, Operation, Reader
from headrace.scheduler.placement.plan import PoolPlan
from headrace.scheduler.placement.queue import PoolQueue
from headrace.scheduler.policy.objectives import Timing
from headrace.scheduler.policy.retries import Failure

UNKNOWN_MODEL = "(unknown)"

Reason = Literal["first", "retry", "hedge", "resume", "moved"]
"""Why an attempt was made. "moved" is the first in a pool that the request failed over to."""


@dataclass(slots=True)
class Attempt:
    """One call to one replica. It has neither `failure` nor `is_whole` if we cancelled it."""

    queue: PoolQueue
    host: HostedModel
    reason: Reason
    part: int
    origin: Origin | None = None
    failure: Failure | None = None
    is_whole: bool = False
    made_progress: bool = False
    ended_s: float = 0.0
    served: Usage | None = None
    """Its share of what the client asked for and got."""
    extra: Usage | None = None
    """What else the replica did: a hedge that lost, an answer begun again, a prompt read again."""

    @property
    def pool(self) -> str | None:
        return self.host.pool_of(self.queue.name)

    def book_as_served(self, usage: Usage, *, is_first: bool) -> None:
        """The client's prompt is counted once, however often it is read."""
        if is_first:
            self.served = usage
        else:
            self.served, self.extra = (
                replace(usage, input_tokens=0),
                replace(usage, output_tokens=0),
            )


@dataclass(slots=True)
class Outcome:
    name: str
    """As the client used it, or UNKNOWN_MODEL if the gateway does not know it."""
    caller: Caller
    error: RequestError | None = None
    operation: Operation[Any] | None = None
    """None if the request was refused before it could be placed."""
    plans: list[PoolPlan] = field(default_factory=list)
    """One for each part of the request. Most have one part."""
    attempts: list[Attempt] = field(default_factory=list)
    usage: Usage | None = None
    """The sum of what was served. None if no replica did any of it."""
    first_piece_s: float | None = None
    timing: Timing = field(init=False)
    met_objectives: bool | None = None
    reader: Reader[Any] | None = None
    """That of the attempt which completed the answer."""
    branches: "list[Outcome] | None" = None
    """Of a request with several answers. Their plans and attempts are also its own."""

    @property
    def code(self) -> str:
        return self.error.code.name if self.error else "OK"

    @property
    def origin(self) -> Origin | None:
        """Who answered, or began to."""
        return self.operation.origin if self.operation else None

    def add_branch(self, branch: "Outcome", *, is_first: bool) -> None:
        assert self.branches is not None
        self.branches.append(branch)
        self.plans += branch.plans
        self.attempts += branch.attempts
        times_s = (self.first_piece_s, branch.first_piece_s)
        self.first_piece_s = min((each for each in times_s if each is not None), default=None)
        if is_first:
            self.reader = branch.reader

    def discard_served(self) -> None:
        """The request begins again, so the client does not pay for what was done."""
        for attempt in self.attempts:
            if attempt.served:
                attempt.served, attempt.extra = None, attempt.served

    def sum_up(self, now_s: float) -> None:
        usage = host = None
        for attempt in self.attempts:
            if served := attempt.served:
                usage, host = _sum(usage, served) if usage else served, attempt.host
        job, arrived_s = self.operation.job if self.operation else None, self.caller.arrived_s
        self.usage, streams = usage, job is not None and job.streams
        first_s = self.first_piece_s - arrived_s if streams and self.first_piece_s else None
        self.timing = Timing(
            streams, first_s, now_s - arrived_s, usage.output_tokens if usage else 0
        )
        if self.branches:
            self._judge_by(self.branches)
        elif job and job.objectives and host and not self.error:
            prefill_s = host.load.pace.costs.idle_prefill_s(job.prompt_tokens)
            self.met_objectives = self.timing.meets(job.objectives, prefill_s)

    def _judge_by(self, branches: "list[Outcome]") -> None:
        """Answers that are written side by side have each their own pace."""
        longest = max(each.timing.tokens for each in branches)
        self.timing.tokens = max(longest, self.timing.tokens // AT_ONCE)
        verdicts = {each.met_objectives for each in branches}
        if not self.error and None not in verdicts:
            self.met_objectives = False not in verdicts


def _sum(one: Usage, other: Usage) -> Usage:
    return Usage(
        one.input_tokens + other.input_tokens,
        one.output_tokens + other.output_tokens,
        one.estimated or other.estimated,
    )
