"""Training the intent classifier on a table of texts and labels."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.builders.tables import read_table
from headrace.core.config.models import Encoder
from headrace.core.errors import ConfigError
from headrace.runtime.classifier import IntentClassifier, Verdict, embed_starts, fit_head
from headrace.runtime.encoders.embedder import SentenceEncoder
from headrace.runtime.encoders.graph import Vectors
from headrace.runtime.settings import TrainedHead

_HELD_OUT_EVERY = 5
_RIGHT_ANSWERS_GIVEN_UP = 0.05
_LISTED_CONFUSIONS = 10

Example = tuple[str, str]


@dataclass(frozen=True, slots=True)
class Confusion:
    label: str
    predicted: str
    count: int


@dataclass(frozen=True, slots=True)
class Training:
    examples: int
    labels: int
    tested_on: str
    accuracy: float
    """Before any threshold."""
    threshold: float
    accuracy_with_threshold: float
    out_of_scope_rejected: float | None
    confusions: list[Confusion]


def read_examples(path: Path) -> list[Example]:
    columns = {"text": ("query", "utterance", "prompt"), "label": ("intent", "class", "category")}
    return [(row.text("text"), row.text("label")) for row in read_table(path, columns)]


def train(
    settings: Encoder, examples: list[Example], tests: list[Example] | None, strays: list[str]
) -> tuple[TrainedHead, Training]:
    """`strays` are texts that fit no intent. Neither they nor `tests` shape the head's weights."""
    spellings = _spellings(examples)
    labels = _labels(examples, spellings)
    held_out = _held_out(labels)
    encoder = SentenceEncoder(Encoder(**settings.model_dump(include=set(Encoder.model_fields))))
    vectors = embed_starts(encoder, [text for text, _ in examples])

    def verdicts(head: TrainedHead, rows: Vectors) -> list[Verdict]:
        return IntentClassifier(encoder, head, "", threshold=0).judge(rows)

    trial = fit_head(vectors[~held_out], labels[~held_out].tolist())
    answers, truth = verdicts(trial, vectors[held_out]), labels[held_out].tolist()
    stray_vectors = embed_starts(encoder, strays) if strays else vectors[:0]
    threshold = _threshold(answers, truth, verdicts(trial, stray_vectors[::2]))

    head = fit_head(vectors, labels.tolist())
    if tests:
        answers = verdicts(head, embed_starts(encoder, [text for text, _ in tests]))
        truth = _labels(tests, spellings).tolist()
    right = np.array([each.intent for each in answers]) == truth
    rejected = [each.confidence < threshold for each in verdicts(head, stray_vectors[1::2])]
    wrong = Counter(
        (label, each.intent)
        for label, each in zip(truth, answers, strict=True)
        if label != each.intent
    )
    training = Training(
        examples=len(examples),
        labels=len(head.labels),
        tested_on="the test table" if tests else "a held-out fifth",
        accuracy=float(right.mean()),
        threshold=threshold,
        accuracy_with_threshold=float((right & (_confidences(answers) >= threshold)).mean()),
        out_of_scope_rejected=float(np.mean(rejected)) if rejected else None,
        confusions=[
            Confusion(*pair, count) for pair, count in wrong.most_common(_LISTED_CONFUSIONS)
        ],
    )
    identity = settings.identity(as_published=True)
    return head.model_copy(update={"encoder": identity, "threshold": threshold}), training


def _plain(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def _spellings(examples: Sequence[Example]) -> dict[str, str]:
    """Labels that differ only in case are one, under its commonest spelling."""
    common = Counter(label for _, label in examples).most_common()
    spellings = {_plain(label): label for label, _ in reversed(common)}
    if len(spellings) < 2:
        raise ConfigError("the table has one label; a classifier needs at least two")
    return spellings


def _labels(examples: Sequence[Example], spellings: dict[str, str]) -> NDArray[Any]:
    if unknown := {label for _, label in examples if _plain(label) not in spellings}:
        raise ConfigError(
            f"the test table has the label {min(unknown)!r}, which training never saw; texts that "
            "fit no intent go in --out-of-scope"
        )
    return np.array([spellings[_plain(label)] for _, label in examples])


def _held_out(labels: NDArray[Any]) -> NDArray[Any]:
    """Every label keeps at least one example to learn from."""
    held_out = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label).tolist()
        Random(0).shuffle(rows)
        held_out[rows[1::_HELD_OUT_EVERY]] = True
    if not held_out.any():
        raise ConfigError("every label has one example; give each at least two")
    return held_out


def _threshold(answers: list[Verdict], truth: list[str], strays: list[Verdict]) -> float:
    """The best trade of right answers kept for strays rejected; with no strays, a fixed price."""
    right = [each for each, label in zip(answers, truth, strict=True) if each.intent == label]
    if not right:
        return 0.0
    kept = _confidences(right)
    if not strays:
        return round(float(np.quantile(kept, _RIGHT_ANSWERS_GIVEN_UP)), 2)
    unwanted = _confidences(strays)
    choices = [step / 100 for step in range(100)]
    return max(choices, key=lambda each: (kept >= each).mean() + (unwanted < each).mean())


def _confidences(verdicts: list[Verdict]) -> NDArray[Any]:
    return np.array([each.confidence for each in verdicts])
