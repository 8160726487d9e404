"""Estimates with 95% confidence intervals."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from headrace.core.text.scores import Floats

_RESAMPLES = 1000


@dataclass(frozen=True, slots=True)
class Estimate:
    value: float
    low: float
    high: float


def bootstrap(rows: Floats, statistic: Callable[[Floats], float]) -> Estimate:
    """`statistic` of the rows' sum, and its spread when rows are drawn again with replacement.

    A row is one independent unit, such as a text. Two systems' numbers side by side in one row
    make the interval a paired one.
    """
    source = np.random.default_rng(0)
    counts = (
        np.bincount(source.integers(len(rows), size=len(rows)), minlength=len(rows))
        for _ in range(_RESAMPLES)
    )
    with np.errstate(all="ignore"):  # a broken model's infinities are results too
        draws = [statistic(np.tensordot(each, rows, axes=1)) for each in counts]
        low, high = np.quantile(draws, [0.025, 0.975])
        return Estimate(float(statistic(rows.sum(axis=0))), float(low), float(high))
