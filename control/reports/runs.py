"""The tables and plots of runs, simulated or real."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from headrace.control.reports.pages import Rows
from headrace.control.reports.plots import line_plot
from headrace.control.traffic.results import Results

Summary = Mapping[str, Any]

_NINES = (0.3, 0.6, 1, 1.5, 2, 2.5, 3, 3.5)
_SHARES = [1 - 10**-nines for nines in _NINES]
_TAIL_LABEL = "nines (1 is P90, 2 is P99, 3 is P99.9)"


def rate_text(rate_rps: float) -> str:
    return f"{rate_rps:.4g}" if rate_rps < 1000 else f"{rate_rps:.0f}"


def _times(key: str, percentile: str) -> Callable[[Summary], str]:
    return lambda summary: f"{summary[key][percentile]:.0f}" if summary[key] else "-"


def _speed_per_user(summary: Summary) -> str:
    return f"{speed:.0f}" if (speed := summary["tokens_per_s_per_user"]) else "-"


_LINES: dict[str, Callable[[Summary], str]] = {
    "requests/s": lambda summary: rate_text(summary["rate_rps"]),
    "within objectives": lambda summary: f"{summary['within_objectives']:.2%}",
    "errors": lambda summary: str(sum(summary["errors"].values())),
    "first token, P50 ms": _times("first_token_ms", "p50"),
    "first token, P99 ms": _times("first_token_ms", "p99"),
    "token gap, P50 ms": _times("token_gap_ms", "p50"),
    "token gap, P99 ms": _times("token_gap_ms", "p99"),
    "token gap, worst ms": _times("token_gap_ms", "max"),
    "whole answer, P99 ms": _times("total_ms", "p99"),
    "tokens/s per user": _speed_per_user,
    "tokens/s in all": lambda summary: f"{summary['output_tokens_per_s']:.0f}",
}


def side_by_side(summaries: Mapping[str, Summary]) -> Rows:
    return [
        ["", *summaries],
        *([name, *map(show, summaries.values())] for name, show in _LINES.items()),
    ]


def one_a_row(summaries: Sequence[Summary]) -> Rows:
    names = [name for name in _LINES if not any(x in name for x in ("P50", "tokens/s", "gap"))]
    return [names, *([_LINES[name](summary) for name in names] for summary in summaries)]


def tail_plots(runs: Mapping[str, Results]) -> list[str]:
    firsts, gaps = {}, {}
    for name, results in runs.items():
        times = [each.first_s * 1000 for each in results.outcomes if each.first_s is not None]
        firsts[name] = list(zip(_NINES, np.quantile(times, _SHARES) if times else (), strict=False))
        gaps[name] = list(zip(_NINES, results.gaps_ms(_SHARES), strict=False))
    return [
        line_plot("Time to the first token", _TAIL_LABEL, "ms", firsts),
        line_plot("Gaps between tokens", _TAIL_LABEL, "ms", gaps),
    ]


def attainment_plot(
    curves: Mapping[str, Sequence[Summary]], title: str = "Requests within their objectives"
) -> str:
    lines = {
        name: sorted((each["rate_rps"], 100 * each["within_objectives"]) for each in summaries)
        for name, summaries in curves.items()
    }
    return line_plot(title, "requests/s", "%", lines)
