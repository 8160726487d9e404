"""GLEU, the usual score of grammar correction (Napoles, Sakaguchi, Post and Tetreault, 2016).

It is BLEU against a reference, less the n-grams kept from the source that the reference changed.
With no source it rewards only likeness to the reference.
"""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_ORDERS = range(1, 5)
_DRAWS = 100
# As the Penn Treebank does, and so JFLEG: "don't," is "do", "n't" and ",".
_WORD = re.compile(r"\w+(?=n't\b)|n't\b|'(?:s|m|d|re|ve|ll)\b|\w+(?:[-./]\w+)*|\.{2,}|--|\S", re.I)
_LOOSE_SPACE = re.compile(r" (?=[,.;:!?%)]|n't\b|'(?:s|m|d|re|ve|ll)\b)|(?<=\() ", re.I)


def words(text: str) -> list[str]:
    return _WORD.findall(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))


def as_typed(text: str) -> str:
    """A tokenized sentence, as a person would have written it."""
    return _LOOSE_SPACE.sub("", text)


def gleu_counts(answer: str, reference: str, source: str = "") -> list[int]:
    """One sentence's two lengths, then its matches and its n-grams for each order."""
    answered, wanted, given = words(answer), words(reference), words(source)
    counts = [len(answered), len(wanted)]
    for order in _ORDERS:
        found, right = _ngrams(answered, order), _ngrams(wanted, order)
        wrong = Counter({gram: n for gram, n in _ngrams(given, order).items() if gram not in right})
        counts += [max(0, (found & right).total() - (found & wrong).total()), found.total()]
    return counts


def drawn_counts(
    answers: Sequence[str], references: Sequence[Sequence[str]], sources: Sequence[str]
) -> Floats:
    """[sentence, draw, counts]. Each draw takes one reference a sentence, the same every time."""
    random = np.random.default_rng(0)
    rows = []
    for answer, choices, source in zip(answers, references, sources, strict=True):
        counts = np.array([gleu_counts(answer, each, source) for each in choices], float)
        rows.append(counts[random.integers(len(choices), size=_DRAWS)])
    return np.array(rows)


def gleu(totals: Floats) -> float:
    """From 0 to 100, given counts summed over sentences. It is the mean of any draws."""
    precisions = totals[..., 2::2] / np.maximum(totals[..., 3::2], 1)
    brevity = np.exp(np.minimum(0, 1 - totals[..., 1] / np.maximum(totals[..., 0], 1)))
    return float(100 * np.mean(brevity * precisions.prod(axis=-1) ** (1 / len(_ORDERS))))


def likeness(answer: str, references: Sequence[str], source: str = "") -> float:
    """One answer's GLEU against its closest reference, from 0 to 1.

    Longer n-grams get one free match (Lin and Och, 2004), or most short answers would score 0.
    """
    if answer in references:
        return 1.0
    counts = np.array([gleu_counts(answer, each, source) for each in references], float)
    counts[:, 4:] += 1
    return max(map(gleu, counts)) / 100


def _ngrams(tokens: list[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(tokens[at : at + order]) for at in range(len(tokens) - order + 1))
