"""Measures with their intervals, and the gate's verdict on them."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from headrace.builders.quality.intervals import Estimate, bootstrap
from headrace.builders.quality.scores import Array, Scores
from headrace.core.config.engines import Gate

Measures = dict[str, Estimate]


@dataclass(frozen=True, slots=True)
class GateReport:
    measures: Measures
    limits: Mapping[str, float]
    """By the gate's own key, such as max_kl."""
    failures: list[str]

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def has_baseline(self) -> bool:
        return "agreement" in self.measures

    def as_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "compared_with": "baseline" if self.has_baseline else "absolute floors",
            "measures": {
                name: {key: x if math.isfinite(x) else None for key, x in asdict(each).items()}
                for name, each in self.measures.items()
            },
            "limits": dict(self.limits),
            "failures": self.failures,
        }


def text_measures(scores: Scores, baseline: Scores | None) -> Measures:
    counts = scores.lengths - 1

    def perplexity(surprise: Array) -> Estimate:
        rows = np.column_stack([scores.by_window(surprise), counts])
        return bootstrap(rows, lambda total: np.exp(total[0] / total[1]))

    targets = np.concatenate([window[1:] for window in scores.windows])
    measures = {
        "perplexity": perplexity(scores.surprise),
        "accuracy": mean(scores.by_window(scores.top_ids[:, 0] == targets), counts),
    }
    if baseline is None or scores.divergence is None:
        return measures
    return measures | {
        "baseline_perplexity": perplexity(baseline.surprise),
        "perplexity_ratio": perplexity(scores.surprise - baseline.surprise),
        "kl": mean(scores.by_window(scores.divergence), counts),
        "agreement": mean(scores.by_window(scores.top_ids[:, 0] == baseline.top_ids[:, 0]), counts),
    }


def mean(totals: Array, counts: Array) -> Estimate:
    """For each token, from sums over windows."""
    return bootstrap(np.column_stack([totals, counts]), lambda total: total[0] / total[1])


def judge(measures: Measures, gate: Gate) -> GateReport:
    """Floors apply only where there is no baseline: a model is not blamed for its original."""
    keys = ["max_perplexity", "min_accuracy"]
    if "agreement" in measures:
        keys = ["max_perplexity_ratio", "max_kl", "min_agreement", "max_gleu_drop"]
    limits = {key: getattr(gate, key) for key in keys if key[4:] in measures}
    failures = []
    for key, limit in limits.items():
        value = measures[key[4:]].value
        if not (value <= limit if key.startswith("max") else value >= limit):  # NaN fails too
            failures.append(f"{key[4:]} is {value:.4g}, and {key} is {limit:g}")
    return GateReport(measures, limits, failures)
