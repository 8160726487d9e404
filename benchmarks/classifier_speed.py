"""The classifier's time for one query, beside that of its bare encoder, on one thread.

    python benchmarks/classifier_speed.py TRAIN.csv TEST.csv

The bare encoder is the tokenizer and the ONNX session alone. The two take turns on each query.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from turns import median_times_ms

from headrace.builders.classifier import read_examples
from headrace.core.config.models import Classifier
from headrace.core.hub import fetch_encoder
from headrace.core.text.tokenizer import Tokenizer
from headrace.runtime.classifier import IntentClassifier, embed_starts, fit_head
from headrace.runtime.encoders.embedder import SentenceEncoder


def main(train: Path, test: Path) -> None:
    settings = Classifier()
    encoder = SentenceEncoder(settings)
    texts, labels = zip(*read_examples(train), strict=True)
    classifier = IntentClassifier(encoder, fit_head(embed_starts(encoder, texts), labels), "")

    folder = fetch_encoder(settings)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / settings.file, options)
    tokenizer = Tokenizer(folder)

    def bare(query: str) -> None:
        ids = np.array([tokenizer.encode(query, framed=True)])
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        session.run(None, feeds)

    contenders = {"bare encoder": bare, "classifier": lambda query: classifier.classify([query])}
    medians = median_times_ms(contenders, (query for query, _ in read_examples(test)))
    for name, median in medians.items():
        print(f"{name:14} {median:.2f} ms")
    print(f"ratio: {medians['classifier'] / medians['bare encoder']:.2f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
