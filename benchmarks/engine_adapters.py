"""Adapters on the built-in engine's fused path: whether they are right, and what they cost.

    python benchmarks/engine_adapters.py

It runs from a bare clone, with torch, Triton, transformers and PEFT and no network, in about a
minute. The model and its requests are those of engine_capacity.py. Three random adapters and the
base answer in one batch, and PEFT scores each answer under each of the four. Throughput is then
measured with 32 adapters loaded, as a ratio to that of requests for the base alone.
"""

import argparse
import gc
import os
import runpy
import time
from contextlib import nullcontext
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from engine_capacity import CLONE, DEVICE, DTYPE, FULL, ON_GPU, SMALL, Size, write_model

from headrace.core.requests import TokenRequest
from headrace.runtime.engine.engine import Engine
from headrace.runtime.engine.loading import load_engine
from headrace.runtime.engine.options import EngineOptions

BASE = ""
THREE: dict[str, dict[str, Any]] = {
    "all": {"r": 16, "lora_alpha": 16, "target_modules": "all-linear"},
    "patterned": {
        "r": 8,
        "lora_alpha": 3,
        "use_rslora": True,
        "rank_pattern": {"v_proj": 24},
        "target_modules": ["q_proj", "v_proj", "up_proj"],
    },
    "dora": {"r": 8, "lora_alpha": 8, "use_dora": True, "target_modules": ["k_proj", "o_proj"]},
}
COPIES = [f"copy-{number}" for number in range(29)]
MIXES = {
    "the base alone": [BASE],
    "1 request in 16 has an adapter": ["all", *[BASE] * 15],
    "three adapters and the base": [*THREE, BASE],
    "all have one adapter": ["all"],
    "all have one of 32": [*THREE, *COPIES],
}
MOST_SHORTFALL = 1.0
"""Of chosen tokens' logits below the best, in deviations. One chosen at random is over 3 below."""


def write_adapters(folder: Path) -> Any:
    """Each changes a projection by about half of its size. Gives PEFT's model, with all three."""
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=DTYPE)
    (first, config), *others = ((name, peft.LoraConfig(**each)) for name, each in THREE.items())
    model = peft.get_peft_model(base.to(DEVICE), config, first)
    for name, config in others:
        model.add_adapter(name, config)
    for name, parameter in model.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            size = 1.0 if ".lora_A." in name else 0.5
            parameter.data.normal_(0, size * parameter.shape[1] ** -0.5)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def answer(engine: Engine, size: Size, names: list[str], count: int, source: Random) -> list[Any]:
    sequences = []
    for name in islice(cycle(names), count):
        prompt = source.sample(range(size.shape["vocab_size"]), size.tokens)
        sequences.append(engine.add(TokenRequest(prompt, size.tokens, adapter=name)))
    while engine.busy:
        engine.step()
    return sequences


@torch.inference_mode()
def scores(reference: Any, name: str, tokens: torch.Tensor, size: Size) -> torch.Tensor:
    """[texts, tokens]: how far each chosen token is below the likeliest, under this adapter."""
    with nullcontext() if name else reference.disable_adapter():
        logits = reference(tokens).logits[:, size.tokens - 1 : -1].float()
    chosen = logits.gather(2, tokens[:, size.tokens :, None])[..., 0]
    return (logits.amax(dim=2) - chosen) / logits.std(dim=2)


def is_right(engine: Engine, reference: Any, size: Size) -> bool:
    names = [BASE, *THREE]
    answers = answer(engine, size, names, max(4, size.batch // 8), Random(0))
    tokens = torch.tensor([each.tokens for each in answers], device=DEVICE)
    under = []
    for name in names:
        if name:
            reference.set_adapter(name)
        under.append(scores(reference, name, tokens, size))
    print(f"  {'':12} PEFT's own choice   shortfall   under the nearest other")
    verdicts = []
    for index, name in enumerate(names):
        own, *others = (under[(index + turn) % 4][index::4] for turn in range(4))
        same, nearest = (own == 0).float().mean(), min(each.mean() for each in others)
        print(f"  {name or 'base':12} {same:17.0%} {own.mean():11.3f} {nearest:25.3f}")
        verdicts.append(own.mean() < min(MOST_SHORTFALL, nearest / 2))
    return all(verdicts)


def report_speed(engine: Engine, size: Size) -> None:
    source, rates = Random(1), {}
    for at_once in (max(1, size.batch // 16), size.batch):
        for mix, names in MIXES.items():
            began_s = time.perf_counter()
            answer(engine, size, names, at_once, source)
            rates[mix] = at_once / (time.perf_counter() - began_s)
            ratio = rates[mix] / rates["the base alone"]
            print(f"  {at_once:4} at once, {mix:32} {rates[mix]:8.1f} requests/s {ratio:6.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model, to try it on a CPU")
    arguments = parser.parse_args()
    if not ON_GPU:
        if not arguments.small:
            parser.error("there is no GPU here; --small runs on a CPU")
        os.environ["TRITON_INTERPRET"] = "1"
        runpy.run_path(str(CLONE / "tests/support/gpu_rounding.py"))
    transformers.logging.disable_progress_bar()
    size, began_s, wrong = SMALL if arguments.small else replace(FULL, batch=256), time.time(), []
    with TemporaryDirectory() as scratch:
        write_model((folder := Path(scratch)) / "base", size)
        reference = write_adapters(folder)
        options = EngineOptions(
            context_tokens=(context_tokens := 2 * size.tokens + 16),
            max_batch_size=size.batch,
            max_batch_tokens=4 * size.batch,
            kv_cache_tokens=2 * size.batch * context_tokens,
            kernels=True,
            adapters=dict.fromkeys(COPIES, folder / "all") | {x: folder / x for x in THREE},
        )
        gc.freeze()  # a capture collects garbage, and so would the steps
        for precision, dtype in (("BF16" if ON_GPU else "FP32", None), ("FP8", "float8")):
            engine = load_engine(folder / "base", replace(options, dtype=dtype))
            print(f"{precision}, loaded after {time.time() - began_s:.0f} s", flush=True)
            if not is_right(engine, reference, size):
                wrong.append(precision)
            report_speed(engine, size)
    if wrong:
        raise SystemExit(f"the answers are wrong in {' and '.join(wrong)}")


if __name__ == "__main__":
    main()
