"""The fused path's mixture of experts, in Triton's interpreter, against the plain one."""

import pytest
import torch

from headrace.runtime.engine import fp8
from headrace.runtime.engine.experts import ExpertWeights, Stack
from headrace.runtime.engine.fast import context
from headrace.runtime.engine.fast.mixing import Routing
from headrace.runtime.engine.model import PlainContext
from support import gpu_rounding  # noqa: F401

EXPERTS, HIDDEN, SIZE = 5, 48, 80
UNCHOSEN = 2


def stack(outputs, inputs, kind):
    weight = torch.randn(EXPERTS, outputs, inputs) / inputs**0.5
    if kind == "plain":
        weight[UNCHOSEN] = torch.nan
        return Stack(weight)
    quantized = fp8.quantize(weight.flatten(0, 1))
    values = quantized.values.view(weight.shape)
    scales = quantized.scales.view(EXPERTS, -1)
    scales[UNCHOSEN] = torch.nan
    input_scale = torch.tensor(0.02) if kind == "static" else None
    return Stack(values.float() if kind == "no FP8 cores" else values, scales, input_scale)


@pytest.mark.parametrize(
    ("kind", "tokens", "activation"),
    [
        ("plain", 70, "gelu_tanh"),
        ("per token", 20, "silu"),
        ("static", 3, "silu"),
        ("no FP8 cores", 3, "silu"),
    ],
)
def test_only_chosen_experts_and_real_tokens_are_computed(kind, tokens, activation):
    """Every token chooses the first expert, so that it has several tiles."""
    torch.manual_seed(0)
    rows, router = torch.randn(tokens, HIDDEN), torch.randn(EXPERTS, HIDDEN) / 7
    rows[:, 0], router[0, 0], router[UNCHOSEN, 0] = 1, 4, -20
    stacks = stack(2 * SIZE, HIDDEN, kind), stack(HIDDEN, SIZE, kind)
    experts = ExpertWeights(router, *stacks, chosen=2, normalizes=False)
    padded = torch.cat([rows, torch.randn(2, HIDDEN)])
    slots = torch.tensor([0] * tokens + [-1] * 2, dtype=torch.int32)
    found = Routing(experts, padded, slots, context._quantized).mix(activation)
    expected = PlainContext().mix(experts, rows, activation)
    torch.testing.assert_close(found[:tokens], expected, atol=1e-4, rtol=0)
    assert not found[tokens:].any()
