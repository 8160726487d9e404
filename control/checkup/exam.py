"""One model on one replica, while it is being checked."""

from dataclasses import dataclass, field
from typing import Any

from headrace.control.checkup.client import COMPLETIONS, Answer, GatewayClient
from headrace.control.checkup.findings import Finding
from headrace.scheduler.telemetry.inventory import Target

COUNTING = "1, 2, 3, 4, 5, 6, 7, 8,"
"""A model is sure of what follows this, and goes on for long."""


@dataclass(slots=True)
class Exam:
    """Owns the target's findings, and the answers that several of its checks share."""

    client: GatewayClient
    target: Target
    gauge_wait_s: float
    route: str = COMPLETIONS
    findings: dict[str, Finding] = field(default_factory=dict)
    texts: list[str] = field(default_factory=list)
    """For its peers to be compared with, as are `vectors` and `scores`."""
    vectors: list[list[float]] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    chats: list[str] = field(default_factory=list)
    """How it met each chat prompt, in words that are the same for replicas that agree."""
    is_given_up: bool = False
    """Its remaining checks are not tried."""
    spread: int = 0
    """How many different first tokens it drew at a high temperature."""
    baselines: dict[str, tuple[Answer, Answer]] = field(default_factory=dict)
    """By prompt, a greedy answer and its repetition."""

    async def ask(self, prompt: str, max_tokens: int, **settings: Any) -> Answer:
        """It is greedy, unless `settings` say otherwise."""
        settings = {"max_tokens": max_tokens, "temperature": 0} | settings
        return await self.client.ask(self.target, self.route, prompt, settings)

    def passed(self, check: str) -> bool:
        return check in self.findings and self.findings[check].verdict == "ok"
