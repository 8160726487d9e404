"""Measures with their intervals, and the gate's verdict on them."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from headrace.builders.quality.intervals import Estimate, bootstrap
from headrace.builders.quality.scores import Array, Scores
from headrace.core.config.engines import Gate
from headrace.core.text.tokenizer import Tokenizer

Measures = dict[str, Estimate]
Values = dict[str, float | None]
"""Measures as a manifest keeps them. None is one that was not finite."""

SOURCE_LIMITS = ("max_perplexity_ratio", "max_kl", "min_agreement", "max_gleu_drop")
_FLOORS = ("max_perplexity", "min_accuracy", "min_gleu_ratio")
# How hard a user's own texts are is unknown, so these catch only a model that is plainly broken.
_FLOORS_FOR_ANY_TEXTS = {"max_perplexity": 1000, "min_accuracy": 0.1}
_CLEAR_GLEU_GAIN = 3.0
_OWN_SCORES = ("bits_per_byte", "perplexity", "accuracy", "gleu", "gleu_ratio", "retrieval")
_COMPARISONS = (
    "perplexity_ratio",
    "kl",
    "agreement",
    "loss_ratio",
    "gleu_drop",
    "cosine",
    "retrieval_drop",
)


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
                name: {key: _finite(x) for key, x in asdict(each).items()}
                for name, each in self.measures.items()
            },
            "limits": dict(self.limits),
            "failures": self.failures,
        }


def read_measures(report: Mapping[str, Any]) -> Measures:
    """From `GateReport.as_json`."""
    return {
        name: Estimate(**{key: _number(x) for key, x in each.items()})
        for name, each in report["measures"].items()
    }


def values_of(measures: Measures) -> Values:
    return {name: _finite(each.value) for name, each in measures.items()}


def describe(values: Values, *, comparisons: bool = False) -> str:
    """A model's own scores on one line, or else those that compare it with another."""
    names = [name for name in (_COMPARISONS if comparisons else _OWN_SCORES) if name in values]
    return ", ".join(f"{name} {_number(values[name]):.4g}" for name in names)


def bits_per_byte(scores: Scores, tokenizer: Tokenizer) -> Estimate:
    """The loss for each byte of the text that was predicted, which holds across tokenizers."""
    sizes = [
        len(tokenizer.decode(window).encode()) - len(tokenizer.decode(window[:1]).encode())
        for window in scores.windows
    ]
    return mean(scores.by_window(scores.surprise) / math.log(2), np.array(sizes))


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
    """Beside the baseline, or with none, on the floors."""
    keys = SOURCE_LIMITS if "agreement" in measures else _FLOORS
    return apply_limits(measures, gate.model_dump(include=set(keys)))


def judge_build(measures: Measures, gate: Gate, *, has_original: bool) -> GateReport:
    """On the floors, and beside its source if it was quantized here.

    A source that is FP8 already has no original, so only the floors can show damaged scales.
    """
    limits = gate.model_dump(include={*_FLOORS, *SOURCE_LIMITS})
    if gate.texts and has_original:
        limits |= _FLOORS_FOR_ANY_TEXTS | gate.model_dump(include=set(_FLOORS), exclude_unset=True)
    return apply_limits(measures, limits)


def judge_beside(ours: Measures, live: Values, gate: Gate) -> GateReport:
    """Beside another checkpoint, which may have another tokenizer.

    A fine-tune pays for its task with general text. So one that is clearly better at the grammar
    set is held only to the floors on the texts. A damaged model can gain a few points on a small
    set by luck, so the whole of its interval must be above the live score.
    """
    live_loss = live["bits_per_byte"] or math.inf  # anything is better than a model that gives NaN
    found = {"loss_ratio": ours["bits_per_byte"].value / live_loss}
    limits = {"max_loss_ratio": gate.max_loss_ratio, "max_gleu_drop": gate.max_gleu_drop}
    if "gleu" in ours:
        live_gleu = _number(live["gleu"])
        found["gleu_drop"] = live_gleu - ours["gleu"].value
        if -found["gleu_drop"] > _CLEAR_GLEU_GAIN and ours["gleu"].low > live_gleu:
            del limits["max_loss_ratio"]
    return apply_limits(
        {name: Estimate(x, math.nan, math.nan) for name, x in found.items()}, limits
    )


def apply_limits(measures: Measures, limits: Mapping[str, float]) -> GateReport:
    """A limit is named max_ or min_, and then its measure. Those with no measure are left out."""
    limits = {key: limit for key, limit in limits.items() if key[4:] in measures}
    failures = []
    for key, limit in limits.items():
        value = measures[key[4:]].value
        if not (value <= limit if key.startswith("max") else value >= limit):  # NaN fails too
            failures.append(f"{key[4:]} is {value:.4g}, and {key} is {limit:g}")
    return GateReport(measures, limits, failures)


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _number(value: float | None) -> float:
    return math.nan if value is None else value
