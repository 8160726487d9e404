"""What speculation gains on grammar correction, with the default config's model and prompt.

    python benchmarks/engine_speculation.py dev.src

The file has a sentence on each line, as JFLEG's has. Two engines, alike but for speculation, take
turns on the same sentences. Times include the prompts, whose shared start is cached.
"""

import argparse
import statistics
import time
from pathlib import Path

from headrace.builders.tables import read_texts
from headrace.control.config_file import load_config
from headrace.core.hub import fetch_llm
from headrace.core.requests import TextRequest, TokenRequest
from headrace.core.text.codec import TextCodec
from headrace.core.text.completion import Completion
from headrace.core.text.scores import as_typed
from headrace.runtime.engine.engine import Engine
from headrace.runtime.engine.loading import load_engine
from headrace.runtime.engine.options import EngineOptions


def answer(engine: Engine, requests: list[TokenRequest], at_once: int) -> list[list[int]]:
    sequences, left, running = [], requests[::-1], 0
    while left or running:
        while left and running < at_once:
            sequences.append(engine.add(left.pop()))
            running += 1
        running -= sum(each.finished for each in engine.step())
    return [each.output for each in sequences]


def compare(folder: Path, rounds: list[list[TokenRequest]], at_once: int) -> None:
    engines = {on: load_engine(folder, EngineOptions(speculation=on)) for on in (False, True)}
    ratios, totals_s, same, tokens = [], {False: 0.0, True: 0.0}, 0, 0
    for engine in engines.values():
        answer(engine, rounds[0][:1], 1)
    for index, requests in enumerate(rounds[1:]):
        answers, took_s = {}, {}
        for on in (False, True) if index % 2 else (True, False):
            began_s = time.perf_counter()
            answers[on] = answer(engines[on], requests, at_once)
            took_s[on] = time.perf_counter() - began_s
            totals_s[on] += took_s[on]
        ratios.append(took_s[False] / took_s[True])
        same += sum(ours == plain for ours, plain in zip(*answers.values(), strict=True))
        tokens += sum(map(len, answers[False]))
    plain, stats = engines[False].stats(), engines[True].stats()
    print(
        f"{at_once} at once: {totals_s[False] / totals_s[True]:.2f} times as fast",
        f"({min(ratios):.2f} to {max(ratios):.2f}, median {statistics.median(ratios):.2f});",
        f"{tokens / totals_s[False]:.0f} against {tokens / totals_s[True]:.0f} tokens/s;",
        f"{plain.steps / stats.steps:.2f} times fewer steps;",
        f"{stats.accepted_tokens} of {stats.drafted_tokens} guesses kept;",
        f"{same} of {sum(map(len, rounds[1:]))} answers identical",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--at-once", type=int, nargs="+", default=[1, 32])
    arguments = parser.parse_args()
    config = load_config(None)
    intent = config.intents["grammar"]
    codec = TextCodec(folder := fetch_llm(config.models[intent.model]))
    requests = []
    for text in map(as_typed, read_texts(arguments.sentences)):
        limit = 2 * len(codec.tokenizer.encode(text)) + 16
        requests.append(Completion(codec, TextRequest(text, limit), intent).token_request)
    for at_once in arguments.at_once:
        size = max(10, 3 * at_once)
        rounds = [requests[start : start + size] for start in range(0, len(requests), size)]
        compare(folder, [requests[-1:], *rounds[:15]], at_once)


if __name__ == "__main__":
    main()
