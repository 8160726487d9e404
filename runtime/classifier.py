"""Telling intents apart: a linear head on a sentence encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from headrace.core.intents import CLASSIFIED_CHARS
from headrace.runtime.encoder import SentenceEncoder, Vectors

# Unit vectors are small, so the usual penalty would leave every confidence near chance.
_INVERSE_PENALTY = 20.0


@dataclass(frozen=True, slots=True)
class LinearHead:
    labels: list[str]
    weights: Vectors
    biases: Vectors

    @classmethod
    def fit(cls, vectors: Vectors, labels: Sequence[str]) -> Self:
        from sklearn.linear_model import LogisticRegression

        # Balanced, because the number of examples says nothing about an intent's traffic.
        regression = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced", max_iter=1000)
        regression.fit(vectors, labels)
        weights, biases = regression.coef_, regression.intercept_
        if len(weights) == 1:  # two labels get one row: the second's score over the first's
            weights, biases = np.vstack([0 * weights, weights]), np.append(0, biases)
        found = [str(label) for label in regression.classes_]
        return cls(found, weights.astype(np.float32), biases.astype(np.float32))

    def probabilities(self, vectors: Vectors) -> Vectors:
        scores = vectors @ self.weights.T + self.biases
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        probabilities: Vectors = odds / odds.sum(axis=1, keepdims=True)
        return probabilities


@dataclass(frozen=True, slots=True)
class Verdict:
    intent: str
    confidence: float
    """In the likeliest intent, even where that was too little and the default was given."""


class IntentClassifier:
    def __init__(
        self,
        encoder: SentenceEncoder,
        examples: Mapping[str, Sequence[str]],
        threshold: float,
        default_intent: str,
    ) -> None:
        self._encoder = encoder
        self._threshold = threshold
        self._default_intent = default_intent
        labels = [intent for intent, texts in examples.items() for _ in texts]
        vectors = self._embed([text for texts in examples.values() for text in texts])
        self._head = LinearHead.fit(vectors, labels)

    def classify(self, texts: Sequence[str]) -> list[Verdict]:
        return [self._verdict(row) for row in self._head.probabilities(self._embed(texts))]

    def _verdict(self, probabilities: Vectors) -> Verdict:
        confidence = float(probabilities.max())
        if confidence < self._threshold:
            return Verdict(self._default_intent, confidence)
        return Verdict(self._head.labels[probabilities.argmax()], confidence)

    def _embed(self, texts: Sequence[str]) -> Vectors:
        starts = [text[:CLASSIFIED_CHARS] for text in texts]
        return self._encoder.embed(self._encoder.tokenize_starts(starts))
