"""Timing functions in turn, so that a busy moment on the machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping


def median_times_ms(
    contenders: Mapping[str, Callable[[str], object]], queries: Iterable[str]
) -> dict[str, float]:
    times_ms: dict[str, list[float]] = {name: [] for name in contenders}
    for query in queries:
        for name, run in contenders.items():
            started_s = time.perf_counter()
            run(query)
            times_ms[name].append((time.perf_counter() - started_s) * 1000)
    return {name: statistics.median(times) for name, times in times_ms.items()}
