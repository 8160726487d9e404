"""The built-in engine beside transformers' continuous batching, on one CPU thread each.

Run it with `make benchmark`, which installs transformers 5. Both sides compute in float32, get
the same prompts, share no prefix, and make the same number of greedy tokens. The rounds are
interleaved, and the time includes prefill.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads, so that it binds every thread
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers

from headrace.core.config.models import Checkpoint
from headrace.core.hub import fetch_llm
from headrace.core.requests import TokenRequest
from headrace.runtime.engine.loading import load_engine
from headrace.runtime.engine.options import EngineOptions

Prompts = list[list[int]]
Generate = Callable[[Prompts], Prompts]

# transformers is timed with each of these page sizes, and its best is the baseline.
PAGE_SIZES = (32, 256)


def headrace_engine(folder: Path, output_tokens: int) -> Generate:
    engine = load_engine(folder, EngineOptions(dtype="float32"))

    def generate(prompts: Prompts) -> Prompts:
        sequences = [engine.add(TokenRequest(prompt, output_tokens)) for prompt in prompts]
        while engine.busy:
            engine.step()
        return [sequence.output for sequence in sequences]

    return generate


def transformers_engine(folder: Path, output_tokens: int, page_size: int) -> Generate:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # The manager and its cache outlive a round, as they would in a server.
    generate_batch = partial(
        model.generate_batch,
        generation_config=transformers.GenerationConfig(
            max_new_tokens=output_tokens, do_sample=False, eos_token_id=-1
        ),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            page_size=page_size, num_blocks=16384 // page_size, max_batch_tokens=512
        ),
        persistent_manager=True,
    )
    return lambda prompts: [each.generated_tokens for each in generate_batch(prompts).values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--input-tokens", type=int, default=50)
    parser.add_argument("--output-tokens", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    folder = fetch_llm(Checkpoint(source=arguments.model))
    engines = {"headrace": headrace_engine(folder, arguments.output_tokens)}
    for size in PAGE_SIZES:
        name = f"transformers {transformers.__version__}, pages of {size}"
        engines[name] = transformers_engine(folder, arguments.output_tokens, size)

    source = random.Random(0)
    rates: dict[str, list[float]] = {name: [] for name in engines}
    equal_answers = 0
    for round_index in range(arguments.rounds + 1):
        prompts = [
            source.sample(range(100, 30_000), arguments.input_tokens)
            for _ in range(arguments.requests)
        ]
        answers = []
        for name, generate in engines.items():
            started_s = time.perf_counter()
            answers.append(generate(prompts))
            rates[name].append(sum(map(len, answers[-1])) / (time.perf_counter() - started_s))
        if round_index:
            equal_answers += sum(answer in answers[1] for answer in answers[0])

    medians = {}
    for name, (_warm_up, *timed) in rates.items():
        medians[name] = statistics.median(timed)
        print(f"{name:40} {medians[name]:6.1f} tokens/s ({min(timed):.1f} to {max(timed):.1f})")
    ours = medians.pop("headrace")
    print(f"ratio to the best baseline: {ours / max(medians.values()):.2f}")
    print(f"identical answers: {equal_answers} of {arguments.rounds * arguments.requests}")


if __name__ == "__main__":
    main()
