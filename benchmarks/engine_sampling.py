"""What each way of choosing tokens adds to a step, beside the likeliest token and a full sort.

    python benchmarks/engine_sampling.py [--rows 1000] [--vocab-size 128256]

It needs only torch, and uses a GPU if there is one. There it also fails if the host waits for the
device. The cases take turns, and each time is a median.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from random import Random

import torch
from torch import Tensor

from headrace.core.requests import Sampling, TokenRequest
from headrace.runtime.engine.sampler import Row, sample
from headrace.runtime.engine.sequence import Sequence

CASES = {
    "temperature 1": Sampling(1),
    "temperature 0.7": Sampling(0.7),
    "min_p": Sampling(0.7, min_p=0.05),
    "top_k and top_p": Sampling(0.7, top_k=20, top_p=0.8),
    "top_p 0.9": Sampling(0.6, top_p=0.9),
    "top_p 0.5": Sampling(0.6, top_p=0.5),
    "greedy with a penalty": Sampling(repetition_penalty=1.1),
}
PROMPT_TOKENS = 500


def rows_of(sampling: Sampling, count: int, vocab_size: int) -> list[Row]:
    prompt = Random(0).choices(range(vocab_size), k=PROMPT_TOKENS)
    return [
        Row(at, Sequence(TokenRequest(prompt, 1, sampling=sampling)), at) for at in range(count)
    ]


def timed(work: Callable[[Tensor], object], logits: Tensor, *, may_wait: bool) -> list[float]:
    """The host's time, and the time until the device is done too."""
    logits = logits.clone()
    if logits.is_cuda:
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("default" if may_wait else "error")
    began_s = time.perf_counter()
    work(logits)
    host_s = time.perf_counter() - began_s
    if logits.is_cuda:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    return [host_s, time.perf_counter() - began_s]


@torch.inference_mode()
def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000 if on_gpu else 8)
    parser.add_argument("--vocab-size", type=int, default=128_256)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    logits = 3 * torch.randn(arguments.rows, arguments.vocab_size, device=device, dtype=dtype)
    works: dict[str, Callable[[Tensor], object]] = {
        "a full sort": lambda each: each.float().softmax(-1).sort(descending=True),
        "greedy": partial(sample, rows=[]),
    }
    for name, sampling in CASES.items():
        works[name] = partial(sample, rows=rows_of(sampling, *logits.shape))
    rounds = [
        {name: timed(work, logits, may_wait=name == "a full sort") for name, work in works.items()}
        for _ in range(arguments.rounds)
    ]
    medians = {
        name: [statistics.median(each[name][at] for each in rounds) * 1000 for at in (0, 1)]
        for name in works
    }
    for name, (host_ms, whole_ms) in medians.items():
        share = whole_ms / medians["a full sort"][1]
        print(f"{name:22} {whole_ms:7.2f} ms, {share:4.0%} of the sort; host {host_ms:6.2f} ms")


if __name__ == "__main__":
    main()
