"""Telling intents apart: a linear head on a sentence encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from headrace.core.config.models import Classifier
from headrace.core.intents import CLASSIFIED_CHARS
from headrace.runtime.encoders.embedder import SentenceEncoder
from headrace.runtime.encoders.graph import Vectors
from headrace.runtime.settings import TrainedHead

# Unit vectors are small, so the usual penalty would leave every confidence near chance.
_INVERSE_PENALTY = 20.0


def embed_starts(encoder: SentenceEncoder, texts: Sequence[str]) -> Vectors:
    return encoder.directions([text[:CLASSIFIED_CHARS] for text in texts])


def fit_head(vectors: Vectors, labels: Sequence[str]) -> TrainedHead:
    from sklearn.linear_model import LogisticRegression

    # Balanced, because the number of examples says nothing about an intent's traffic.
    regression = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced", max_iter=1000)
    regression.fit(vectors, labels)
    weights, biases = regression.coef_, regression.intercept_
    if len(weights) == 1:  # two labels get one row: the second's score over the first's
        weights, biases = np.vstack([0 * weights, weights]), np.append(0, biases)
    return TrainedHead(
        as_published=True,
        labels=regression.classes_.tolist(),
        weights=weights.astype(float).round(6).tolist(),
        biases=biases.astype(float).round(6).tolist(),
    )


def fit_examples(encoder: SentenceEncoder, examples: Mapping[str, Sequence[str]]) -> TrainedHead:
    labels = [intent for intent, texts in examples.items() for _ in texts]
    texts = [text for texts in examples.values() for text in texts]
    return fit_head(embed_starts(encoder, texts), labels)


@dataclass(frozen=True, slots=True)
class Verdict:
    intent: str
    confidence: float
    """In the likeliest intent, even where that was too little and the default was given."""


class IntentClassifier:
    def __init__(
        self,
        encoder: SentenceEncoder,
        head: TrainedHead,
        default_intent: str,
        threshold: float | None = None,
    ) -> None:
        self._encoder = encoder
        self._labels = head.labels
        self._weights = np.array(head.weights, np.float32).T
        self._biases = np.array(head.biases, np.float32)
        self._default_intent = default_intent
        self._threshold = head.threshold if threshold is None else threshold

    def classify(self, texts: Sequence[str]) -> list[Verdict]:
        return self.judge(embed_starts(self._encoder, texts))

    def judge(self, vectors: Vectors) -> list[Verdict]:
        scores = vectors @ self._weights + self._biases
        confidences = 1 / np.exp(scores - scores.max(axis=1, keepdims=True)).sum(axis=1)
        return [
            Verdict(self._labels[best] if sure >= self._threshold else self._default_intent, sure)
            for best, sure in zip(scores.argmax(axis=1), confidences.tolist(), strict=True)
        ]


def load_classifier(
    settings: Classifier, examples: Mapping[str, Sequence[str]], default_intent: str
) -> IntentClassifier:
    """With no `head`, one is fitted to the examples."""
    encoder = SentenceEncoder(settings)
    if settings.head:
        head = TrainedHead.read(Path(settings.head))
    else:
        head = fit_examples(encoder, examples)
    return IntentClassifier(encoder, head, default_intent, settings.threshold)
