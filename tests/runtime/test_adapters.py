"""Adapters in the built-in engine, beside PEFT."""

from random import Random

import pytest
import torch

from headrace.core.errors import InvalidRequest, SetupError
from headrace.core.requests import TokenRequest
from headrace.runtime.engine import engine as engine_module
from headrace.runtime.engine import loading
from headrace.runtime.engine.fast import adapting
from headrace.runtime.engine.options import EngineOptions
from support import gpu_rounding  # noqa: F401
from support.tiny_adapters import greedy, write_adapter
from support.tiny_models import VOCAB_SIZE, run, write_tiny_model

THREE = {
    "usual": {"lora_alpha": 16},
    "patterned": {
        "target_modules": "all-linear",
        "use_rslora": True,
        "rank_pattern": {"k_proj": 2, r"layers\.0\.mlp\.up_proj": 20},
        "alpha_pattern": {"down_proj": 3},
    },
    "dora": {"target_modules": ["k_proj", "o_proj", "gate_proj"], "use_dora": True},
}
PROMPT = Random(0).choices(range(VOCAB_SIZE), k=19)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """The base's folder, the adapters' folders, and the reference for each name."""
    base = tmp_path_factory.mktemp("base")
    references = {"": write_tiny_model(base, "Qwen2", num_hidden_layers=1)}  # which has biases
    folders = {name: tmp_path_factory.mktemp(name) for name in THREE}
    references |= {name: write_adapter(folders[name], base, **THREE[name]) for name in THREE}
    return base, folders, references


def load(monkeypatch, base, folders, **options):
    monkeypatch.setattr(loading, "check_runner", lambda *_: None)
    return loading.load_engine(base, EngineOptions(adapters=folders, **options))


def first_logits(monkeypatch, engine, names, prompt=PROMPT):
    """From one step, which has them all."""
    seen, sample = [], engine_module.sample

    def record(logits, *more):
        seen.append(logits.clone())
        return sample(logits, *more)

    with monkeypatch.context() as patch:
        patch.setattr(engine_module, "sample", record)
        run(engine, *(TokenRequest(prompt, 1, adapter=name) for name in names))
    (logits,) = seen
    return logits


def expected_logits(reference, prompt=PROMPT):
    with torch.inference_mode():
        return reference(torch.tensor([prompt])).logits[0, -1]


@pytest.mark.parametrize("kernels", [False, True], ids=["plain", "fused"])
def test_three_adapters_and_the_base_in_one_batch_give_pefts_tokens(three, monkeypatch, kernels):
    base, folders, references = three
    engine = load(monkeypatch, base, folders, kernels=kernels, overlap=kernels)
    requests = [TokenRequest(PROMPT, 5, adapter=name) for name in references]
    expected = [greedy(reference, PROMPT, 5) for reference in references.values()]
    assert len(set(map(tuple, expected))) == 4
    assert run(engine, *requests) == expected
    assert engine.stats().steps <= 6


def test_each_adapter_has_its_own_prefixes(three, monkeypatch):
    base, folders, references = three
    engine = load(monkeypatch, base, folders)
    for reused in (0, 1):
        for name, reference in references.items():
            before = engine.stats().reused_blocks
            found = first_logits(monkeypatch, engine, [name])[0]
            torch.testing.assert_close(found, expected_logits(reference), atol=2e-4, rtol=0)
            assert engine.stats().reused_blocks - before == reused
    with pytest.raises(InvalidRequest, match="holds no adapter 'other'"):
        engine.add(TokenRequest(PROMPT, 1, adapter="other"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"layers_to_transform": [1], "layers_pattern": "layers"}),
        ("Llama", {"target_modules": r".*\.1\.(mlp\..*_proj|self_attn\.o_proj)"}),
        ("Llama", {"target_modules": "all-linear", "exclude_modules": ["up_proj"]}),
        ("Qwen2", {"target_modules": ["q_proj", "down_proj"], "lora_bias": True}),
        ("Qwen2", {"target_modules": ["v_proj"], "bias": "all", "use_dora": True}),
        ("Phi3", {"target_modules": "all-linear"}),
        ("Mixtral", {"target_modules": ["q_proj", "o_proj"]}),
    ],
    ids=["layers", "expression", "exclusion", "lora_bias", "trained biases", "joined", "mixture"],
)
def test_settings_are_honoured_as_in_peft(tmp_path, monkeypatch, family, settings):
    base = write_tiny_model(tmp_path / "base", family, pad_token_id=0)
    expected = expected_logits(write_adapter(tmp_path / "a", tmp_path / "base", **settings))
    assert (expected - expected_logits(base)).abs().max() > 0.1
    engine = load(monkeypatch, tmp_path / "base", {"a": tmp_path / "a"})
    found = first_logits(monkeypatch, engine, ["a"])[0]
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kernels", [False, True], ids=["plain", "fused"])
def test_on_an_fp8_base_each_row_is_nearest_its_own_adapter(three, monkeypatch, kernels):
    base, folders, references = three
    engine = load(monkeypatch, base, folders, kernels=kernels, dtype="float8")
    found = first_logits(monkeypatch, engine, references, PROMPT[:7])
    expected = torch.stack([expected_logits(each, PROMPT[:7]) for each in references.values()])
    distances = torch.cdist(found, expected) / expected.norm(dim=1)
    assert distances.argmin(dim=1).tolist() == [0, 1, 2, 3]
    assert distances.diagonal().max() < 2 * distances[0, 0]  # which is what FP8 does to the base


def test_kernels_equal_the_plain_updates_where_inputs_are_split(monkeypatch, three):
    """As a real model's are. These sizes also cut each part at an odd place."""
    base, folders, references = three
    monkeypatch.setattr(adapting, "_LEAST_SPAN", 32)
    monkeypatch.setattr(adapting, "_STEP", 32)
    monkeypatch.setattr(adapting, "_COLUMNS", 64)
    monkeypatch.setattr(adapting, "_SPARE_PROGRAMS", 0)
    names = ["dora", "", "patterned", "dora", "usual"]
    engine = load(monkeypatch, base, folders, kernels=True)
    found = first_logits(monkeypatch, engine, names, PROMPT[:3])
    expected = torch.stack([expected_logits(references[each], PROMPT[:3]) for each in names])
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def test_step_with_no_adapter_launches_nothing_for_them(three, monkeypatch):
    base, folders, references = three
    engine = load(monkeypatch, base, folders, kernels=True)
    monkeypatch.setattr(adapting.FusedUpdates, "__call__", None)
    assert run(engine, TokenRequest([1, 2], 1)) == [greedy(references[""], [1, 2], 1)]


def test_start_up_check_refuses_kernels_that_leave_adapters_out(three, monkeypatch):
    base, folders, _ = three
    monkeypatch.setattr(adapting.FusedUpdates, "__call__", lambda *_: None)
    options = EngineOptions(adapters=folders, kernels=True, context_tokens=16, max_batch_size=1)
    with pytest.raises(SetupError, match="differ from the plain path"):
        loading.load_engine(base, options)
