"""How much one constrained request of eight slows the other seven, with SmolLM2-135M.

    python benchmarks/engine_guidance.py [--rounds 9] [--tokens 48]

Batches with and without the constraint take turns. Every schema is new, so each round pays for its
compiling. The constrained answer is as long as the others, and the time is until they have ended.
"""

import argparse
import json
import statistics
import time
from dataclasses import replace

from headrace.core.config.models import Checkpoint
from headrace.core.hub import fetch_llm
from headrace.core.requests import Guide, Sampling, TokenRequest
from headrace.core.text.tokenizer import Tokenizer
from headrace.runtime.engine.engine import Engine
from headrace.runtime.engine.loading import load_engine
from headrace.runtime.engine.options import EngineOptions

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("rivers", "bridges", "moons", "cheeses", "ports", "birds", "trains", "cities")


def guide(number: int) -> Guide:
    fields = {f"name_{number}": {"type": "string"}, "year": {"type": "integer"}}
    item = {"type": "object", "properties": fields, "required": list(fields)}
    return Guide("json_schema", json.dumps({"type": "array", "items": item, "minItems": 50}))


def time_of_others(engine: Engine, requests: list[TokenRequest]) -> float:
    began_s = time.perf_counter()
    last, *others = (engine.add(each) for each in requests)
    while any(each.output_length < each.request.max_tokens for each in others):
        for progress in engine.step():
            if progress.error:
                raise progress.error
    took_s = time.perf_counter() - began_s
    if last.output_length < 0.8 * last.request.max_tokens:
        raise SystemExit(f"the eighth request made only {last.output_length} tokens meanwhile")
    engine.cancel(last)
    return took_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=48)
    arguments = parser.parse_args()
    folder = fetch_llm(Checkpoint(source=MODEL))
    engine, tokenizer = load_engine(folder, EngineOptions(prefix_reuse=False)), Tokenizer(folder)
    engine.prepare_guides()
    free = [
        TokenRequest(
            tokenizer.encode(f"Some famous {topic} with their years, as a JSON list:\n"),
            arguments.tokens,
            sampling=Sampling(temperature=1, seed=seed),
        )
        for seed, topic in enumerate(TOPICS)
    ]
    time_of_others(engine, [replace(each, max_tokens=2) for each in free])
    ratios = []
    for number in range(arguments.rounds):
        batches = {"free": free, "guided": [replace(free[0], guide=guide(number)), *free[1:]]}
        order = sorted(batches, reverse=number % 2 == 1)
        took_s = {name: time_of_others(engine, batches[name]) for name in order}
        ratios.append(took_s["guided"] / took_s["free"])
    print(
        f"with one of eight constrained, the others take {statistics.median(ratios):.3f} times",
        f"as long ({min(ratios):.3f} to {max(ratios):.3f} in {len(ratios)} rounds)",
    )


if __name__ == "__main__":
    main()
