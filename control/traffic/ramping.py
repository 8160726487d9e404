"""Choosing the rates of a stress test: up by steps until one fails, then between the last two."""

from collections.abc import Mapping

CONCURRENCY_SHARE = 0.8
"""Of the concurrency at the limit: what an autoscaler should aim for."""

_GROWTH = 1.5
_PRECISION = 1.12
_LOWERINGS = 3


def next_rate(held: Mapping[float, bool], start_rps: float, max_rps: float) -> float | None:
    """`held` has each rate tried so far. None means that the search is over."""
    if not held:
        return min(start_rps, max_rps)
    good = max((rate for rate, holds in held.items() if holds), default=None)
    bad = min((rate for rate, holds in held.items() if not holds), default=None)
    if good is None:
        return min(held) / 2 if len(held) <= _LOWERINGS else None
    if bad is None:
        return min(good * _GROWTH, max_rps) if good < max_rps else None
    return float((good * bad) ** 0.5) if bad / good > _PRECISION else None
