"""Whether each family is right on a GPU's fused path, with graphs, in BF16 and in FP8.

    python benchmarks/engine_families.py

It runs from a bare clone, with torch, Triton and transformers and no network. Each model has a real
one's heads and experts, two layers and random weights, and a process of its own. A prompt longer
than its window is answered, and the logits are set beside transformers' in float32. The figure is
the median token's relative error; what rounding explains is transformers' own in BF16, and in FP8
that of the plain path, which emulates FP8 with ordinary products.
"""

import argparse
import multiprocessing
import os
import runpy
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
import transformers

# An install only gives the clone's folders this one name.
sys.modules["headrace"] = ModuleType("headrace")
sys.modules["headrace"].__path__ = [str(CLONE := Path(__file__).parents[1])]

from headrace.core.requests import TokenRequest  # noqa: E402
from headrace.runtime.engine.loading import load_engine  # noqa: E402
from headrace.runtime.engine.model import Head  # noqa: E402
from headrace.runtime.engine.options import EngineOptions  # noqa: E402

ON_GPU = torch.cuda.is_available()
VOCAB_SIZE = 2048
WINDOW, PROMPT_TOKENS, ANSWER_TOKENS, STEP_TOKENS = (
    (200, 700, 24, 256) if ON_GPU else (8, 20, 2, 16)
)
MOST_ROUNDINGS = 1.5
"""How many times the error that rounding explains ours may be."""


def sizes(hidden: int, mlp: int, heads: int, kv_heads: int, **more: Any) -> dict[str, Any]:
    if not ON_GPU:
        hidden, mlp, heads, kv_heads = 64, 32, 4, 2
        more |= {key: 32 for key in ("head_dim", "moe_intermediate_size") if key in more}
    return more | {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


PAIRS = 48 if ON_GPU else 6
LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1.0] * PAIRS,
    "long_factor": [1.0 + pair for pair in range(PAIRS)],
}
GRANITE = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0}
FAMILIES = {
    "Mistral": sizes(4096, 14336, 32, 8, sliding_window=WINDOW),
    "Qwen2": sizes(1536, 8960, 12, 2, use_sliding_window=True, sliding_window=WINDOW)
    | {"max_window_layers": 1, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
    "Gemma3Text": sizes(2560, 10240, 8, 4, head_dim=256, sliding_window=WINDOW)
    | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "Phi3": sizes(3072, 8192, 24, 8, sliding_window=WINDOW, partial_rotary_factor=0.75)
    | {"original_max_position_embeddings": 2 * WINDOW, "rope_scaling": LONG_ROPE},
    "Mixtral": sizes(4096, 14336, 32, 8, sliding_window=WINDOW) | {"num_hidden_layers": 1},
    "Qwen3Moe": sizes(2048, 6144, 32, 4, head_dim=128, moe_intermediate_size=768)
    | {"num_experts": 128 if ON_GPU else 9, "num_experts_per_tok": 8, "norm_topk_prob": True},
    "GraniteMoe": sizes(1024, 512, 16, 8, attention_multiplier=1 / 16, **GRANITE)
    | {"num_local_experts": 32 if ON_GPU else 9, "num_experts_per_tok": 8},
}


def write_model(folder: Path, family: str) -> Any:
    torch.manual_seed(0)
    common = {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 2, "max_position_embeddings": 4096}
    tokens = {"pad_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": False}
    config = getattr(transformers, f"{family}Config")(**common | tokens | FAMILIES[family])
    config.initializer_range = config.hidden_size**-0.5
    with torch.device("cuda" if ON_GPU else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model.eval()


def engine_answer(
    folder: Path, dtype: str, prompt: list[int], *, kernels: bool = True
) -> tuple[list[int], torch.Tensor]:
    """Loading compares the fused path with the plain one, on several sequences at once."""
    limits = {"max_batch_size": 8, "max_batch_tokens": STEP_TOKENS, "kv_cache_tokens": 2048}
    engine = load_engine(folder, EngineOptions(dtype=dtype, kernels=kernels, **limits))
    logits, head = [], Head.__call__

    def recorded(self: Head, states: torch.Tensor) -> torch.Tensor:
        logits.append((found := head(self, states)).float().clone())
        return found

    sequence = engine.add(TokenRequest(prompt, ANSWER_TOKENS))
    with patch.object(Head, "__call__", recorded):
        while engine.busy:
            engine.step()
    return sequence.output, torch.cat(logits)[:ANSWER_TOKENS]


def their_logits(model: Any, tokens: list[int]) -> torch.Tensor:
    ids = torch.tensor([tokens[:-1]], device=model.device)
    return model(input_ids=ids, use_cache=False).logits[0, -ANSWER_TOKENS:].float()


def error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).median())


@torch.no_grad()
def check(family: str) -> bool:
    began_s, passed = time.monotonic(), True
    if not ON_GPU:
        runpy.run_path(str(CLONE / "tests/support/gpu_rounding.py"))
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    prompt = Random(0).choices(range(1, VOCAB_SIZE), k=PROMPT_TOKENS)
    with TemporaryDirectory() as scratch:
        rounded = write_model(folder := Path(scratch), family)
        exact = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        exact.to(rounded.device)
        for dtype in ("bfloat16" if ON_GPU else "float32", "float8"):
            try:
                answer, logits = engine_answer(folder, dtype, prompt)
                expected = their_logits(exact, prompt + answer)
                ours = error(logits, expected)
                if dtype == "float8":
                    answer, logits = engine_answer(folder, dtype, prompt, kernels=False)
                    rounding = error(logits, their_logits(exact, prompt + answer))
                else:
                    rounding = error(their_logits(rounded, prompt + answer), expected)
                is_right = ours < MOST_ROUNDINGS * rounding
                verdict = f"error {ours:.4f}, where rounding explains {rounding:.4f}"
            except Exception:
                is_right, verdict = False, traceback.format_exc(-4)
            passed &= is_right
            took = f"{time.monotonic() - began_s:3.0f} s"
            print(f"{family:11} {dtype:9} {'ok' if is_right else 'FAILED':6} {took}  {verdict}")
            sys.stdout.flush()
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny models, to try it on a CPU")
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    arguments = parser.parse_args()
    if not ON_GPU:
        if not arguments.small:
            parser.error("there is no GPU here; try --small")
        os.environ["TRITON_INTERPRET"] = "1"
    os.environ["OMP_NUM_THREADS"] = "2"
    # A pool for each, since a fault on the GPU spoils its process, and a crash its pool.
    context = multiprocessing.get_context("spawn")
    pools = {family: ProcessPoolExecutor(1, context) for family in arguments.only}
    pending = {family: pool.submit(check, family) for family, pool in pools.items()}
    failed = [name for name, each in pending.items() if each.exception() or not each.result()]
    for family in failed:
        if crash := pending[family].exception():
            print(f"{family:11} FAILED: {crash!r}")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
