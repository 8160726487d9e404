"""Choosing a replica.

`token-load` takes the lowest (prompt tokens waiting there + this prompt's) x (requests there + 1),
after LMetric (arXiv 2603.15202). The first factor is how long this request would wait for its
first token, and the second how many streams its prefill would hold up. It cannot see how long
an answer will be, or how long a stranger's prompt is.

The others count our own requests at most, and are here to compare against.
"""

import itertools
from collections.abc import Callable, Sequence
from random import Random
from typing import Protocol

from headrace.core.names import PolicyName
from headrace.scheduler.policy.load import ModelLoad

# Even a full cache will free some blocks soon, so it must never look infinitely costly.
_MAX_KV_SHARE = 0.98


class Policy(Protocol):
    def choose(
        self, loads: Sequence[ModelLoad], prompt_tokens: int, now_s: float, source: Random
    ) -> int:
        """The index of the replica to use, among one model's."""


class TokenLoad:
    def choose(
        self, loads: Sequence[ModelLoad], prompt_tokens: int, now_s: float, source: Random
    ) -> int:
        foreign = [load.foreign(now_s) for load in loads]
        # A replica that reports nothing is neither idle nor full: take it to be like the rest.
        known = [each for each in foreign if each]
        usual_requests = sum(each.requests for each in known) / max(1, len(known))
        usual_kv_share = sum(each.kv_share for each in known) / max(1, len(known))

        costs = []
        for load, others in zip(loads, foreign, strict=True):
            requests = load.replica.requests + (others.requests if others else usual_requests)
            kv_share = min(others.kv_share if others else usual_kv_share, _MAX_KV_SHARE)
            tokens = load.replica.prefill_tokens + prompt_tokens
            costs.append(tokens * (requests + 1) / (1 - kv_share))
        return _lowest(costs, source)


class LeastRequest:
    def choose(
        self, loads: Sequence[ModelLoad], prompt_tokens: int, now_s: float, source: Random
    ) -> int:
        return _lowest([load.replica.requests for load in loads], source)


class PowerOfTwo:
    def choose(
        self, loads: Sequence[ModelLoad], prompt_tokens: int, now_s: float, source: Random
    ) -> int:
        pair = source.sample(range(len(loads)), min(2, len(loads)))
        return min(pair, key=lambda index: loads[index].replica.requests)


class RoundRobin:
    def __init__(self) -> None:
        self._turns = itertools.count()

    def choose(
        self, loads: Sequence[ModelLoad], prompt_tokens: int, now_s: float, source: Random
    ) -> int:
        return next(self._turns) % len(loads)


POLICIES: dict[PolicyName, Callable[[], Policy]] = {
    "token-load": TokenLoad,
    "least-request": LeastRequest,
    "power-of-two": PowerOfTwo,
    "round-robin": RoundRobin,
}


def _lowest(costs: Sequence[float], source: Random) -> int:
    """Ties go at random, or every gateway would favour the first replica."""
    lowest = min(costs)
    return source.choice([index for index, cost in enumerate(costs) if cost == lowest])
