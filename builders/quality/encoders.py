"""Whether an encoder tells texts apart, and how it compares with the live one.

Vectors that clients have stored are useless beside those of another encoder, even a better one.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from headrace.builders.quality.report import GateReport, apply_limits, mean
from headrace.builders.quality.scores import OWN_TEXTS
from headrace.builders.tables import read_texts
from headrace.core.config.models import CrossEncoder, Encoder, OnnxModel
from headrace.core.contracts.encoders import Options
from headrace.core.errors import SetupError
from headrace.runtime.encoders.embedder import SentenceEncoder
from headrace.runtime.encoders.graph import Vectors
from headrace.runtime.encoders.reranker import PairScorer

_MIN_RETRIEVAL = 0.4
_MIN_COSINE = 0.95
_CANDIDATES = 4
_MIN_RERANKED = 0.55  # chance gives 0.25
_MAX_RETRIEVAL_DROP = 0.15
_CUT = Options(truncate=True)


def embed(settings: Encoder, texts: list[str]) -> Vectors:
    with _running(settings):
        return SentenceEncoder(settings).directions(texts)


def embed_halves(settings: Encoder) -> Vectors:
    """[text, half, dimension], of the built-in texts."""
    halves = _halves()
    return embed(settings, [half for each in halves for half in each]).reshape(len(halves), 2, -1)


def try_out(settings: OnnxModel) -> None:
    if isinstance(settings, CrossEncoder):
        with _running(settings):
            PairScorer(settings).score("a query", ["a text"], _CUT)
    else:
        assert isinstance(settings, Encoder)
        embed(settings, ["a text"])


def score_halves(settings: CrossEncoder) -> Vectors:
    """A row for each text's first half: the scores of its own second half, and then of others'."""
    halves = _halves()
    seconds = [second for _, second in halves] * 2
    with _running(settings):
        scorer = PairScorer(settings)
        rows = [
            scorer.score(first, seconds[index : index + _CANDIDATES], _CUT)
            for index, (first, _) in enumerate(halves)
        ]
    return np.array(rows)


def judge_reranker(scores: Vectors, live: Vectors | None = None) -> GateReport:
    """Nobody stores a reranker's scores, so a new one need only be no worse than the live one."""
    wins, counts = _wins(scores), np.ones(len(scores))
    if live is None:
        return apply_limits({"retrieval": mean(wins, counts)}, {"min_retrieval": _MIN_RERANKED})
    drop = mean(_wins(live) - wins, counts)
    return apply_limits({"retrieval_drop": drop}, {"max_retrieval_drop": _MAX_RETRIEVAL_DROP})


def judge_alone(vectors: Vectors) -> GateReport:
    """How often the first half of a text is nearest to its own second half."""
    nearest = (vectors[:, 0] @ vectors[:, 1].T).argmax(axis=1)
    retrieval = mean(nearest == np.arange(len(vectors)), np.ones(len(vectors)))
    return apply_limits({"retrieval": retrieval}, {"min_retrieval": _MIN_RETRIEVAL})


def judge_beside(vectors: Vectors, live: Vectors) -> GateReport:
    if vectors.shape != live.shape:
        report = GateReport(
            {}, {}, [f"it has {vectors.shape[-1]} dimensions, not {live.shape[-1]}"]
        )
    else:
        cosine = mean((vectors * live).sum(axis=(1, 2)), np.full(len(vectors), 2))
        report = apply_limits({"cosine": cosine}, {"min_cosine": _MIN_COSINE})
    failures = [f"{each}, so stored vectors would not match" for each in report.failures]
    return GateReport(report.measures, report.limits, failures)


def _wins(scores: Vectors) -> Vectors:
    wins: Vectors = (scores[:, 0] > scores[:, 1:].max(axis=1)).astype(np.float32)
    return wins


def _halves() -> list[tuple[str, str]]:
    texts = [text.split() for text in read_texts(OWN_TEXTS)]
    return [(" ".join(x[: len(x) // 2]), " ".join(x[len(x) // 2 :])) for x in texts]


@contextmanager
def _running(settings: OnnxModel) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):  # a broken model's NaN is a result too
            yield
    except SetupError:
        raise
    except Exception as error:  # onnxruntime raises nothing narrower
        raise SetupError(f"cannot run {settings.file} of {settings.source}: {error}") from None
