"""The most requests/s that the built-in engine serves on one GPU, with P99 under a second.

    python benchmarks/engine_capacity.py

It runs from a bare clone, with torch, Triton and transformers 5 and no network, in under eight
minutes. The model has Llama-3.2-1B's shape and random weights. A request has 50 distinct tokens in
and exactly 50 out, and shares no prefix. Arrivals are Poisson, each timed from when it is due.

Each contender gets a process of its own. Its answers are checked against transformers' plain
forward pass before it is timed.
"""

import argparse
import json
import multiprocessing
import os
import platform
import runpy
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from random import Random
from string import ascii_lowercase
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

# An install only gives the clone's folders this one name.
sys.modules["headrace"] = ModuleType("headrace")
sys.modules["headrace"].__path__ = [str(CLONE := Path(__file__).parents[1])]

from headrace.core.requests import TokenRequest  # noqa: E402
from headrace.runtime.engine.loading import load_engine  # noqa: E402
from headrace.runtime.engine.options import EngineOptions  # noqa: E402
from headrace.runtime.engine.worker import quieten_collector  # noqa: E402

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
BUDGET_S = 450
MOST_SHORTFALL = 1.0
"""Of chosen tokens' logits below the best, in deviations. One chosen at random is over 3 below."""


@dataclass(frozen=True)
class Size:
    shape: dict[str, int]
    tokens: int
    batch: int
    objective_s: float
    trial_s: float
    trials: int


def shape(*sizes: int) -> dict[str, int]:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    return dict(zip((*names, "num_attention_heads", "num_key_value_heads"), sizes, strict=True))


FULL = Size(shape(128256, 2048, 8192, 16, 32, 8), 50, 2048, objective_s=1, trial_s=6, trials=5)
SMALL = Size(shape(2048, 64, 128, 1, 4, 2), 4, 4, objective_s=20, trial_s=1, trials=1)


@dataclass(frozen=True)
class Server:
    add: Callable[[list[int]], object]
    """It gives the request's key."""
    poll: Callable[[float], list[tuple[object, list[int]]]]
    """Work for one step, or wait up to so many seconds, and give the answers that are whole."""
    setting: str = ""


@contextmanager
def ours(folder: Path, size: Size, **choices: Any) -> Iterator[Server]:
    context_tokens = 2 * size.tokens + 16
    options = EngineOptions(
        context_tokens=context_tokens,
        max_batch_size=size.batch,
        max_batch_tokens=size.batch * 4,
        kv_cache_tokens=size.batch * 2 * context_tokens,
    )
    engine = load_engine(folder, replace(options, **choices))
    yield Server(
        lambda prompt: engine.add(TokenRequest(prompt, size.tokens)),
        lambda _: [
            (each.sequence, each.sequence.output) for each in engine.step() if each.finished
        ],
    )


@contextmanager
def theirs(folder: Path, size: Size) -> Iterator[Server]:
    """On a GPU, the fastest of five settings tried. 5.17's defaults gave wrong answers there."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE).to(DEVICE)
    limits = {"num_blocks": 64, "max_batch_tokens": 64}
    if ON_GPU:
        limits = {"num_blocks": 512, "max_batch_tokens": 1024, "use_async_batching": True}
    with model.continuous_batching_context_manager(
        generation_config=transformers.GenerationConfig(
            max_new_tokens=size.tokens, do_sample=False, eos_token_id=-1
        ),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**limits),
    ) as manager:

        def poll(timeout_s: float) -> list[tuple[object, list[int]]]:
            result = manager.get_result(timeout=max(timeout_s, 1e-4))
            if not manager.is_running() or (result and result.error):
                raise RuntimeError(f"transformers failed: {result and result.error}")
            return [(result.request_id, result.generated_tokens)] if result else []

        chosen = manager.continuous_batching_config
        setting = (
            f"attention {model.config._attn_implementation}, graphs {chosen.use_cuda_graph}, "
            f"overlap {chosen.use_async_batching}"
        )
        yield Server(manager.add_request, poll, setting)


CONTENDERS = {
    "FP8": partial(ours, kernels=True, overlap=True, dtype="float8"),
    "transformers": theirs,
    "BF16: and overlap": partial(ours, kernels=True, overlap=True),
    "and CUDA graphs": partial(ours, kernels=True, overlap=False),
    "and fused kernels": partial(ours, kernels=True, overlap=False, graphs=False),
    "plain PyTorch": partial(ours, kernels=False, overlap=False),
}
"""In the order that they run, so that a shortage of time falls on those that matter least."""


class Client:
    def __init__(self, server: Server, size: Size) -> None:
        self._server = server
        self._size = size
        self._random = Random(0)

    def shortfall(self, folder: Path) -> float:
        """Of eight answers, from enough at once to fill the largest step."""
        count = max(8, self._size.batch // 8)
        prompts = {self._server.add(each): each for each in (self._prompt() for _ in range(count))}
        texts = []
        while prompts:
            texts += [prompts.pop(key) + answer for key, answer in self._whole(1)]
        tokens = torch.tensor(texts[:: count // 8], device=DEVICE)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE).to(DEVICE)
        with torch.inference_mode():
            logits = model(tokens).logits[:, self._size.tokens - 1 : -1].float()
        chosen = logits.gather(2, tokens[:, self._size.tokens :, None])[..., 0]
        return float(((logits.amax(dim=2) - chosen) / logits.std(dim=2)).mean())

    def saturated_rps(self) -> float:
        """With no objective, in ever larger bursts. A short trial could pass above this rate."""
        count, best = self._size.batch // 4, 0.0
        while True:
            took_s = max(self._latencies_s(np.zeros(count), give_up_s=np.inf))
            if took_s > self._size.trial_s / 2:
                return max(best, count / took_s)
            count, best = count * 2, max(best, count / took_s)

    def capacity(self, most_rps: float) -> tuple[float, float | None]:
        """The highest rate that held, and its P99."""
        size, low, high, held_p99_s = self._size, 0.0, most_rps, None
        rate, trials = 0.8 * high, 0
        while trials < size.trials and rate > most_rps / 100:
            gaps = [self._random.expovariate(rate) for _ in range(int(rate * size.trial_s) + 1)]
            latencies_s = self._latencies_s(np.cumsum(gaps), give_up_s=1.5 * size.objective_s)
            p99_s = float(np.quantile(latencies_s, 0.99))
            if len(latencies_s) == len(gaps) and p99_s < size.objective_s:
                low, held_p99_s = rate, p99_s
            else:
                high = rate
            rate, trials = (low + high) / 2, trials + bool(low)
        return low, held_p99_s

    def _latencies_s(self, times_s: np.ndarray, give_up_s: float) -> list[float]:
        due = [(at_s, self._prompt()) for at_s in reversed(times_s.tolist())]
        sent, latencies_s, began_s = {}, [], time.perf_counter()
        while due or sent:
            now_s = time.perf_counter() - began_s
            while due and due[-1][0] <= now_s:
                at_s, prompt = due.pop()
                sent[self._server.add(prompt)] = at_s
            for key, _ in self._whole(due[-1][0] - now_s if due else 1):
                latencies_s.append(time.perf_counter() - began_s - sent.pop(key))
                if latencies_s[-1] > give_up_s:
                    due.clear()
        return latencies_s

    def _whole(self, timeout_s: float) -> list[tuple[object, list[int]]]:
        answers = self._server.poll(timeout_s)
        assert all(len(answer) == self._size.tokens for _, answer in answers)
        return answers

    def _prompt(self) -> list[int]:
        return self._random.sample(range(self._size.shape["vocab_size"]), self._size.tokens)


def measure(name: str, folder: Path, size: Size) -> dict[str, Any]:
    transformers.logging.disable_progress_bar()
    torch.backends.cuda.enable_cudnn_sdp(False)  # as our engine does; it would stall on new shapes
    if not ON_GPU:
        runpy.run_path(str(CLONE / "tests/support/gpu_rounding.py"))
    with CONTENDERS[name](folder, size) as server:
        client = Client(server, size)
        if not (shortfall := client.shortfall(folder)) < MOST_SHORTFALL:
            raise RuntimeError(f"its tokens are {shortfall:.2f} deviations below the likeliest")
        quieten_collector()
        most_rps = client.saturated_rps()
        rps, p99_s = client.capacity(most_rps)
    found = {"rps": rps, "p99_s": p99_s, "saturated_rps": most_rps}
    return found | {"shortfall": shortfall, "setting": server.setting}


def write_model(folder: Path, size: Size) -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**size.shape, tie_word_embeddings=True, eos_token_id=0)
    # Or the last token's own embedding would outweigh all that the layers add.
    config.initializer_range = size.shape["hidden_size"] ** -0.5
    with torch.device(DEVICE):
        transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).save_pretrained(folder)


def write_tokenizer(folder: Path, size: Size) -> None:
    """Like Llama 3's, it looks up whole words first. Those of up to four letters fill it."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    short = ("".join(each) for n in range(1, 5) for each in product(ascii_lowercase, repeat=n))
    words = dict.fromkeys(["that", "with", "this", "from", *short])
    spellings = [
        "<end>",
        *letters,
        *(f"\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}{word}" for word in words),
    ]
    vocabulary = dict(zip(spellings, range(size.shape["vocab_size"]), strict=False))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))


def report(results: dict[str, dict[str, Any]]) -> None:
    baseline = results.get("transformers", {}).get("rps")
    print(f"{'':20} requests/s   P99 s   to transformers   with no objective")
    for name, each in reversed(results.items()):
        if "failed" in each:
            print(f"{name:20} failed: {each['failed']}")
            continue
        p99 = f"{each['p99_s']:.2f}" if each["rps"] else "-"
        ratio = f"{each['rps'] / baseline:.2f}" if baseline else "-"
        print(f"{name:20} {each['rps']:10.1f} {p99:>7} {ratio:>17} {each['saturated_rps']:19.1f}")
    if baseline is not None:
        print("transformers chose", results["transformers"]["setting"])
    fp8, bf16 = (results.get(name, {}).get("rps") for name in ("FP8", "BF16: and overlap"))
    if fp8 and bf16:
        print(f"FP8 to BF16: {fp8 / bf16:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model, to try it on a CPU")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--write-model", type=Path, metavar="FOLDER", help="and measure nothing")
    arguments = parser.parse_args()
    if not ON_GPU:
        if not arguments.small:
            parser.error("there is no GPU here; --small runs on a CPU")
        os.environ["TRITON_INTERPRET"] = "1"
    transformers.logging.disable_progress_bar()
    size, end_s, results = SMALL if arguments.small else FULL, time.monotonic() + BUDGET_S, {}
    if arguments.write_model:
        write_model(arguments.write_model, size)
        write_tokenizer(arguments.write_model, size)
        return
    setting = {name: version(name) for name in ("torch", "triton", "transformers")}
    setting["device"] = torch.cuda.get_device_name() if ON_GPU else f"{platform.machine()} CPU"
    print(setting, flush=True)
    if not ON_GPU:
        print("In float32, with interpreted kernels and no graphs: these rates mean nothing.")

    with TemporaryDirectory() as folder:
        write_model(Path(folder), size)
        for index, name in enumerate(arguments.only):
            limit_s = (end_s - time.monotonic()) * min(1, 1.6 / (len(arguments.only) - index))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pending = pool.apply_async(measure, (name, Path(folder), size))
                try:
                    results[name] = pending.get(limit_s)
                except Exception as error:  # the others' figures are still worth having
                    print(error.__cause__ or "", file=sys.stderr)
                    results[name] = {"failed": str(error) or f"not done in {limit_s:.0f} s"}
    report(results)
    if arguments.json:
        arguments.json.write_text(json.dumps(setting | {"argv": sys.argv, "results": results}))
    sys.exit(any("failed" in each for each in results.values()))


if __name__ == "__main__":
    main()
