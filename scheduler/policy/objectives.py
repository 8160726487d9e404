"""Whether an answer came in time."""

from dataclasses import dataclass

from headrace.core.config.schema import Objectives

# A short answer gets the time of a few more tokens, or one hiccup would fail it.
_GRACE_TOKENS = 4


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

    def meets(self, objectives: Objectives) -> bool:
        first_s = (objectives.ttft_ms or float("inf")) / 1000
        rest_s = (objectives.tpot_ms or float("inf")) / 1000 * (self.tokens + _GRACE_TOKENS)
        if objectives.total_ms and self.total_s > objectives.total_ms / 1000:
            return False
        if self.first_token_s is None:
            return self.total_s <= first_s + rest_s
        return self.first_token_s <= first_s and self.total_s - self.first_token_s <= rest_s
