"""The cap on what spilled requests may cost."""

from headrace.core.config.pools import Pool
from headrace.core.requests import Usage
from headrace.scheduler.access.limits import Limit
from headrace.scheduler.access.shared_memory import SharedMemory
from headrace.scheduler.policy.jobs import Job

_ASSUMED_ANSWER_TOKENS = 2048
# The allowance may be whole as an hour begins, so an hour can use 61 minutes' worth.
_MINUTES = 61


class SpillCap:
    """A request reserves the most that it should cost, and gets back what it did not use.

    A gateway's workers share one allowance, which is its equal part of the cap.
    """

    def __init__(
        self, model: str, name: str, pool: Pool, memory: SharedMemory, gateways: int
    ) -> None:
        assert pool.spill
        self._price = pool.price
        self._usd_per_minute = (pool.spill.max_usd_per_hour or 0) / _MINUTES / gateways
        self._limit = None
        if self._usd_per_minute:
            self._limit = Limit(memory, f"spill {model} {name}", self._usd_per_minute)

    def reserve(self, job: Job) -> float | None:
        """The dollars set aside, or None if the cap does not allow it."""
        if not (self._price and self._limit):
            return 0.0
        usd = self._price.of_tokens(job.prompt_tokens, min(job.max_tokens, _ASSUMED_ANSWER_TOKENS))
        if usd > self._usd_per_minute or self._limit.take(usd, required=usd):
            return None
        return usd

    def settle(self, reserved_usd: float, usage: Usage | None) -> None:
        if self._price and self._limit:
            usd = self._price.of_tokens(usage.input_tokens, usage.output_tokens) if usage else 0
            self._limit.adjust(usd - reserved_usd)
