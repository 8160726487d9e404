"""Statistics that stay valid however often they are looked at.

An ordinary interval that is checked every second will exclude the truth sooner or later. These are
confidence sequences: by Ville's inequality, each holds at all times at once, except with the chance
ALPHA (Robbins, 1970; Howard and Ramdas, 2022). They take requests to be independent.
"""

import math
from dataclasses import dataclass

from pydantic import BaseModel

from headrace.scheduler.telemetry.reports import Histogram, top_of

ALPHA = 0.005

_STAKE = 0.8
_MEANS = [step / 20 for step in range(-19, 20)]


@dataclass(frozen=True, slots=True)
class Interval:
    value: float
    low: float
    high: float


def rate(hits: int, count: int) -> Interval:
    value = hits / count if count else 0.0

    def edge(outside: float) -> float:
        inside = value
        for _ in range(30):
            middle = (inside + outside) / 2
            if _is_ruled_out(middle, hits, count):
                outside = middle
            else:
                inside = middle
        return outside

    return Interval(value, edge(0.0) if hits else 0.0, edge(1.0) if hits < count else 1.0)


def quantile(times: Histogram, share: float) -> Interval:
    """A time is ruled out if too many, or too few, requests took longer."""
    longer = count = sum(times.values())
    value, low, high = 0.0, 0.0, math.inf
    for bucket in sorted(times):
        if (too_many := longer > (1 - share) * count) and _is_ruled_out(1 - share, longer, count):
            low = top_of(bucket - 1)
        if too_many:
            value = top_of(bucket)
        longer -= times[bucket]
        if longer < (1 - share) * count and _is_ruled_out(1 - share, longer, count):
            high = top_of(bucket)
            break
    return Interval(value, low, high)


def _is_ruled_out(chance: float, hits: int, count: int) -> bool:
    """Whether a Jeffreys mixture of all chances explains the counts 1 / ALPHA times as well."""
    misses = count - hits
    mixture = math.lgamma(hits + 0.5) + math.lgamma(misses + 0.5) - math.lgamma(count + 1)
    likelihood = hits * math.log(chance) + misses * math.log1p(-chance)
    return mixture - math.log(math.pi) - likelihood > -math.log(ALPHA)


class Drops(BaseModel):
    """Two bets on whether drops in a score, each from -1 to 1, average more than a margin.

    The bet that they do starts again whenever it has lost, so a long good past cannot hide a new
    fault (an e-detector: Shin, Ramdas and Rinaldo, 2023). Wealth is kept as its logarithm.
    """

    count: int = 0
    total: float = 0
    worse: float = 0
    no_worse: float = 0
    below: list[float] = [0] * len(_MEANS)
    above: list[float] = [0] * len(_MEANS)

    def add(self, drop: float, margin: float) -> None:
        self.count += 1
        self.total += drop
        self.worse = max(0, self.worse + math.log1p(_STAKE * (drop - margin) / (1 + margin)))
        if not self.is_no_worse:
            self.no_worse += _bet_below(margin, drop)
        for index, mean in enumerate(_MEANS):
            self.below[index] += _bet_below(mean, drop)
            self.above[index] += _bet_below(-mean, -drop)

    @property
    def is_suspect(self) -> bool:
        return self.worse > 1

    @property
    def is_worse(self) -> bool:
        return self.worse > -2 * math.log(ALPHA)

    @property
    def is_no_worse(self) -> bool:
        return self.no_worse > -math.log(ALPHA)

    @property
    def mean(self) -> Interval:
        """Whatever no such bet has ruled out (Waudby-Smith and Ramdas, 2024)."""

        def ruled_out(wealths: list[float]) -> list[float]:
            pairs = zip(_MEANS, wealths, strict=True)
            return [mean for mean, wealth in pairs if wealth > -math.log(ALPHA)]

        low, high = max(ruled_out(self.above), default=-1), min(ruled_out(self.below), default=1)
        return Interval(self.total / max(1, self.count), low, high)


def _bet_below(mean: float, drop: float) -> float:
    return math.log1p(_STAKE / 2 * (mean - drop) / (1 - mean))
