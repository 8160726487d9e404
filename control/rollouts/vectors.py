"""Encoders' answers to their probes. Clients store vectors, so new ones must match the old."""

import functools
import math

from headrace.control.rollouts.answers import Both, ProbeAnswers
from headrace.control.rollouts.pairs import Pairs
from headrace.core.contracts.rerankers import scores_agree

_LEAST_COSINE = 0.95  # as in a build's gate


class ProbeVectors(ProbeAnswers):
    """Each answer is a vector's numbers, with spaces between them."""

    noun = "vectors"

    def are_alike(self, control: str, candidate: str) -> bool:
        return False

    def _compare(self, control: str, candidate: str) -> list[Pairs]:
        both = self._side_by_side(control, candidate)
        return self._matches(f"probes' matching {self.noun}", both)

    def _compare_with_first(self, pool: str) -> list[Pairs]:
        both = self._first_and_latest(pool)
        return self._matches(f"{self.noun} that match its first", both)

    def _matches(self, name: str, both: Both) -> list[Pairs]:
        scores = [(1.0, float(self._is_match(before, after))) for _, before, after in both]
        return [Pairs(name, scores, 1, self._settings.margin)] if scores else []

    def _is_match(self, before: str, after: str) -> bool:
        return _cosine(before, after) >= _LEAST_COSINE


class ProbeScores(ProbeVectors):
    """Each answer is a reranker's scores for a few documents. Clients set thresholds on them."""

    noun = "scores"

    def _is_match(self, before: str, after: str) -> bool:
        return scores_agree(_numbers(before), _numbers(after))


def _numbers(text: str) -> list[float]:
    return [float(each) for each in text.split()]


@functools.lru_cache(maxsize=256)
def _cosine(before: str, after: str) -> float:
    """0 for vectors of different sizes."""
    one, other = _numbers(before), _numbers(after)
    size = math.hypot(*one) * math.hypot(*other)
    if len(one) != len(other) or not size:
        return 0.0
    return sum(a * b for a, b in zip(one, other, strict=True)) / size
