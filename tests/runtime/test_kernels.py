"""The GPU's path on a CPU: its kernels are interpreted, and compiled for an H100."""

import json
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from random import Random

import pytest
import torch

from headrace.core.checkpoint import Architecture
from headrace.core.errors import SetupError
from headrace.core.requests import TokenRequest
from headrace.runtime.engine import engine as engine_module
from headrace.runtime.engine import fp8, loading
from headrace.runtime.engine.fast import context
from headrace.runtime.engine.fast.runner import step_sizes
from headrace.runtime.engine.model import Norm, PlainContext
from headrace.runtime.engine.options import EngineOptions
from support import gpu_rounding  # noqa: F401
from support.families import write_family
from support.tiny_adapters import write_adapter
from support.tiny_models import LLAMA_3_ROPE, VOCAB_SIZE, run, write_tiny_model


def logits_of(monkeypatch, folder, **options):
    """Of prompts that share blocks, and are cut into chunks beside answers that are decoding."""
    seen, sample, source = {}, engine_module.sample, Random(0)
    start = source.choices(range(VOCAB_SIZE), k=33)
    prompts = [start + source.choices(range(VOCAB_SIZE), k=more) for more in (2, 45)] + [[7]]

    def record(logits, rows):
        for at, sequence, index in rows:
            seen[len(sequence.request.prompt), index] = logits[at]
        return sample(logits, rows)

    with monkeypatch.context() as patch:
        patch.setattr(loading, "check_runner", lambda *_: None)
        patch.setattr(engine_module, "sample", record)
        settings = EngineOptions(max_batch_size=3, max_batch_tokens=32, **options)
        requests = [TokenRequest(each, 2, min_tokens=1) for each in prompts]
        run(loading.load_engine(folder, settings), *requests)
    assert len(seen) == 6
    return seen


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"rope_scaling": LLAMA_3_ROPE, "rope_theta": 500.0}),
        ("Qwen2", {"hidden_size": 72, "num_attention_heads": 3, "num_key_value_heads": 1}),
        ("Qwen3", {"head_dim": 32, "num_key_value_heads": 4}),
    ],
    ids=["Llama 3", "sizes that are no powers of two", "Qwen3"],
)
def test_fused_path_gives_the_plain_paths_logits(tmp_path, monkeypatch, family, settings):
    write_tiny_model(tmp_path, family, num_hidden_layers=2 if family == "Llama" else 1, **settings)
    fused = logits_of(monkeypatch, tmp_path, kernels=True, overlap=True)
    torch.testing.assert_close(fused, logits_of(monkeypatch, tmp_path), atol=2e-4, rtol=0)


@pytest.mark.parametrize("operation", ["product", "normed_product", "gated_product"])
@pytest.mark.parametrize("input_scale", [None, torch.tensor(0.01)], ids=["per token", "static"])
def test_fused_fp8_products_equal_emulated_ones(operation, input_scale):
    torch.manual_seed(0)
    quantized = fp8.quantize(torch.randn(32, 48) * torch.rand(32, 1))
    weight, bias = fp8.Fp8Weight(quantized.values, quantized.scales, input_scale), torch.randn(32)
    rows = torch.randn(5, 96 if operation == "gated_product" else 48) * 3
    rows[1] = 0
    norm = [Norm(torch.rand(48) + 0.5, 1e-5)] * (operation == "normed_product")
    scaled = fp8.make_scaled_linear(weight, bias, torch.float32)
    emulated = fp8.make_emulated_linear(weight, bias, torch.float32)
    expected = getattr(PlainContext(), operation)(emulated, rows, *norm)
    torch.testing.assert_close(getattr(PlainContext(), operation)(scaled, rows, *norm), expected)
    fused = getattr(context.FusedContext, operation)(None, scaled, rows, *norm)
    torch.testing.assert_close(fused, expected, atol=1e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    write_tiny_model(folder := tmp_path_factory.mktemp("tiny"), num_hidden_layers=1)
    return folder


def load_fast(folder):
    options = EngineOptions(dtype="float8", kernels=True, context_tokens=48, max_batch_size=3)
    return loading.load_engine(folder, options)


def test_start_up_check_passes_right_kernels_in_fp8(tiny):
    (answer,) = run(load_fast(tiny), TokenRequest([1, 2, 3], 2))
    assert len(answer) == 2


@pytest.mark.parametrize("fault", ["no rotation", "decoding sees no past"])
def test_start_up_check_refuses_wrong_kernels(tiny, monkeypatch, fault):
    load = context.FusedContext.load

    def load_wrongly(self, layout):
        load(self, layout)
        (self._positions if fault == "no rotation" else self._tiles[0][2::4]).zero_()

    monkeypatch.setattr(context.FusedContext, "load", load_wrongly)
    with pytest.raises(SetupError, match="differ from the plain path"):
        load_fast(tiny)


def test_start_up_check_refuses_wrong_fp8_products(tiny, monkeypatch):
    scaled_mm = torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **more: scaled_mm(*args, **more) * 1.1)
    with pytest.raises(SetupError, match="FP8 products are wrong"):
        load_fast(tiny)


def test_steps_are_padded_by_at_most_an_eighth():
    sizes = step_sizes(8192)
    assert (sizes[-1], len(sizes)) == (8192, 56)
    assert all(b - a <= max(16, a / 8) for a, b in pairwise(sizes))


def test_every_launch_compiles_for_an_h100(tmp_path):
    """In another process, since Triton is either an interpreter or a compiler."""
    sizes = {"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 1}
    write_tiny_model(tmp_path, num_hidden_layers=1, intermediate_size=1792, **sizes)
    assert Architecture.read(tmp_path).head_size == 128
    write_adapter(
        tmp_path / "adapter", tmp_path, target_modules=["v_proj", "down_proj"], use_dora=True
    )
    settings = {"num_hidden_layers": 1, "hidden_size": 128, "num_attention_heads": 2}
    wide = settings | {"head_dim": 256, "num_key_value_heads": 1}
    write_family(tmp_path / "wide", "Gemma3Text", **wide)
    write_family(
        tmp_path / "experts",
        "GraniteMoe",
        **settings | {"intermediate_size": 128, "hidden_size": 256},
    )
    script = Path(__file__).parents[1] / "support" / "compile_kernels.py"
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-P", script, tmp_path, tmp_path / "wide", tmp_path / "experts"]
    printed = subprocess.check_output(command, env=environment)
    compiled = json.loads(printed)
    assert {each["name"] for each in compiled} == {
        "prepare_rows",
        "rotate_and_store",
        "attend_tiles",
        "choose_experts",
        "multiply_by_expert",
        "add_shares",
        "project_down",
        "project_up",
    }
    assert max(each["shared_bytes"] for each in compiled) <= 99 * 1024  # an L4 has no more
    products = ("attend_tiles", "multiply_by_expert", "project_down", "project_up")
    assert all(each["uses_tensor_cores"] == (each["name"] in products) for each in compiled)
    assert any(each["makes_fp8"] for each in compiled)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_emulated_fp8_product_holds_in_16_bits(dtype):
    torch.manual_seed(0)
    weight, rows = fp8.quantize(torch.randn(64, 2048) / 45), torch.randn(4, 2048).to(dtype)
    expected = fp8.make_emulated_linear(weight, None, torch.float32)(rows.float())
    found = fp8.make_emulated_linear(weight, None, dtype)(rows)
    torch.testing.assert_close(found.float(), expected, atol=0.03, rtol=0)
