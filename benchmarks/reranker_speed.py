"""The reranker's time for one request, beside that of sentence-transformers, on one thread.

    python benchmarks/reranker_speed.py [SOURCE] [--documents 32] [--rounds 9]

The two take turns on the same query and documents, which are the gate's built-in texts.
"""

import argparse
import itertools
import os

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import sentence_transformers
from turns import median_times_ms

from headrace.builders.quality.scores import OWN_TEXTS
from headrace.builders.tables import read_texts
from headrace.core.config.models import CrossEncoder
from headrace.core.contracts.encoders import NO_OPTIONS
from headrace.runtime.encoders.reranker import PairScorer

QUERY = "How does a ferry cross the river?"


def main(source: str, count: int, rounds: int) -> None:
    documents = list(itertools.islice(itertools.cycle(read_texts(OWN_TEXTS)), count))
    ours = PairScorer(CrossEncoder(source=source))
    theirs = sentence_transformers.CrossEncoder(source, device="cpu")
    contenders = {
        "sentence-transformers": lambda query: theirs.predict([(query, x) for x in documents]),
        "headrace": lambda query: ours.score(query, documents, NO_OPTIONS),
    }
    medians = median_times_ms(contenders, [QUERY] * rounds)
    for name, median in medians.items():
        print(f"{name}: {median:.0f} ms for {count} documents")
    print(f"ratio: {medians['headrace'] / medians['sentence-transformers']:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--documents", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    main(arguments.source, arguments.documents, arguments.rounds)
