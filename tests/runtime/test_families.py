"""Each family against transformers in float32, on the plain path and on the fused one."""

import json
from dataclasses import replace
from random import Random

import pytest
import torch
import transformers

from headrace.builders.quality.forward import Scorer
from headrace.core.checkpoint import Architecture
from headrace.core.errors import SetupError
from headrace.core.families import FAMILIES
from headrace.core.requests import TokenRequest
from headrace.runtime.engine import loading, model
from headrace.runtime.engine.blocks import BLOCK_TOKENS
from headrace.runtime.engine.options import EngineOptions
from support import gpu_rounding  # noqa: F401
from support.families import SETTINGS, WINDOW, YARN, greedy, write_family
from support.tiny_models import VOCAB_SIZE, run

# Past the window, and across the length of 24 at which Phi-3's rotation changes.
PROMPT, ANSWER_TOKENS = Random(0).choices(range(VOCAB_SIZE), k=23), 3
TOLERANCE = 3e-4


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """For a family: its folder, and transformers' answer and logits."""
    found = {}

    def write(family):
        if family not in found:
            reference = write_family(folder := tmp_path_factory.mktemp(family), family)
            found[family] = folder, *greedy(reference, PROMPT, ANSWER_TOKENS)
        return found[family]

    return write


def answer(folder, prompt=PROMPT, count=ANSWER_TOKENS, **options):
    """The engine's tokens and logits, with the prompt cut into chunks."""
    seen, head = [], model.Head.__call__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "check_runner", lambda *_: None)
        patch.setattr(model.Head, "__call__", lambda *given: keep(seen, head(*given)))
        settings = EngineOptions(max_batch_size=1, max_batch_tokens=16, **options)
        (tokens,) = run(loading.load_engine(folder, settings), TokenRequest(prompt, count))
    return tokens, torch.cat(seen)


def keep(seen, logits):
    seen.append(logits.clone())
    return logits


@pytest.mark.parametrize("family", SETTINGS)
@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_greedy_tokens_and_logits_equal_transformers(written, family, fused):
    folder, expected, logits = written(family)
    tokens, found = answer(folder, kernels=fused, overlap=fused)
    assert tokens == expected
    torch.testing.assert_close(found, logits, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("family", SETTINGS)
def test_gate_scores_as_transformers_does(written, family):
    folder, tokens, logits = written(family)
    surprise = Scorer(folder, [PROMPT + tokens, PROMPT + tokens[:1]]).score().surprise
    expected = -logits.log_softmax(dim=1).amax(dim=1)
    last_of_each = [surprise[len(PROMPT + tokens) - 2], surprise[-1]]
    assert last_of_each == pytest.approx(expected[[-1, 0]].tolist(), abs=TOLERANCE)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("Mistral", {"sliding_window": 12}),
        ("Ministral", {"layer_types": None}),
        ("Mixtral", {"sliding_window": None}),
        ("Mixtral", {"num_experts_per_tok": 3}),
        ("Qwen2", {"max_window_layers": 0, "layer_types": None}),
        ("Qwen2", {"use_sliding_window": False}),
        ("Qwen2", {"rope_scaling": YARN | {"attention_factor": 1.0}}),
        ("Qwen2", {"rope_scaling": YARN | {"beta_fast": 2}}),
        ("Qwen3Moe", {"norm_topk_prob": True}),
        ("Gemma3Text", {"query_pre_attn_scalar": 32}),
        ("Gemma3Text", {"rope_local_base_freq": 900.0}),
        ("Gemma3Text", {"rope_scaling": None}),
        ("Gemma3Text", {"hidden_activation": "silu"}),
        ("Gemma3Text", {"final_logit_softcapping": None}),
        ("Gemma3Text", {"sliding_window": 256}),
        ("Phi3", {"rope_scaling": None}),
        ("Phi3", {"original_max_position_embeddings": 25}),
        ("Phi3", {"max_position_embeddings": 48}),
        ("Phi3", {"sliding_window": None}),
        ("Granite", {"attention_multiplier": 0.25}),
        ("Granite", {"embedding_multiplier": 1.0}),
        ("GraniteMoe", {"residual_multiplier": 1.0}),
        ("GraniteMoe", {"logits_scaling": 1.0}),
    ],
    ids=str,
)
def test_comparison_would_notice_one_feature_missing(written, tmp_path, family, change):
    folder, _, logits = written(family)
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | change))
    assert (answer(tmp_path)[1] - logits).abs().max() > 30 * TOLERANCE


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("Llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 3.0}}),
        ("Llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("Qwen3", {"rope_scaling": YARN | {"truncate": False, "beta_fast": 4, "beta_slow": 2}}),
        ("Qwen3", {"rope_scaling": {"type": "yarn", "factor": 2.0, "attention_factor": 0.7}}),
        ("Llama", {"sliding_window": 4, "embedding_multiplier": 9.0, "hidden_act": "gelu_new"}),
        ("Qwen3Moe", {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("Qwen3Moe", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 9}),
    ],
    ids=str,
)
def test_other_settings_mean_what_they_do_to_transformers(tmp_path, family, settings):
    _, logits = greedy(write_family(tmp_path, family, **settings), PROMPT, ANSWER_TOKENS)
    torch.testing.assert_close(answer(tmp_path)[1], logits, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("options", [{"overlap": True}, {"speculation": True}], ids=str)
def test_short_and_long_sequences_share_steps_but_no_cache(tmp_path, options):
    """With LongRoPE, the same first block has other keys in a long sequence."""
    reference = write_family(tmp_path, "Phi3")
    prompts = [PROMPT[:17], PROMPT + PROMPT, PROMPT[:18], PROMPT[:4] * 5]
    engine = loading.load_engine(tmp_path, EngineOptions(max_batch_tokens=32, **options))
    expected = [greedy(reference, each, 12)[0] for each in prompts]
    for _ in range(2):
        assert run(engine, *(TokenRequest(each, 12) for each in prompts)) == expected
    assert engine.stats().reused_blocks > 0


@pytest.mark.parametrize("family", ["Mixtral", "GraniteMoe"])
def test_fused_fp8_experts_equal_emulated_ones(written, family):
    folder, _, exact = written(family)
    fused, plain = (
        answer(folder, PROMPT, 1, dtype="float8", kernels=each)[1] for each in (True, False)
    )
    assert (fused - plain).norm() < 0.1 * (plain - exact[:1]).norm()


@pytest.mark.parametrize(
    "family",
    {each.name: each for each in FAMILIES.values()}.values(),
    ids=lambda each: each.model_type,
)
def test_missing_keys_have_transformers_defaults(family):
    theirs = transformers.AutoConfig.for_model(family.model_type)
    stated = {key: value for key, value in family.defaults.items() if value is not None}
    found = {key: getattr(theirs, key, getattr(theirs, f"_{key}", None)) for key in stated}
    if stated.get("use_sliding_window") is False:  # it then forgets the window
        found["sliding_window"] = type(theirs)(use_sliding_window=True).sliding_window
    assert found == stated


def test_gemma_is_never_computed_in_float16(written, monkeypatch):
    folder, *_ = written("Gemma3Text")
    with pytest.raises(SetupError, match="overflows in float16"):
        loading.open_weights(folder, "float16")
    monkeypatch.setattr(loading, "_best_dtype", lambda _: torch.float16)  # as on a T4
    assert loading.open_weights(folder).dtype == torch.float32


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_cache_outside_the_window_is_never_read(written, fused):
    folder, expected, _ = written("Mistral")
    options = EngineOptions(kernels=fused, max_batch_size=1, max_batch_tokens=32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "check_runner", lambda *_: None)
        engine = loading.load_engine(folder, options)
    sequence = engine.add(TokenRequest(PROMPT, ANSWER_TOKENS))
    engine.step()
    first_slot = sequence.blocks[0] * BLOCK_TOKENS
    cache = (engine._runner._contexts[0] if fused else engine._runner)._cache
    with torch.inference_mode():
        cache[:, first_slot : first_slot + len(PROMPT) - WINDOW + 1] = torch.nan
    run(engine)
    assert sequence.output == expected


def test_multimodal_gemma_is_its_text_model(written):
    text, whole = (Architecture.read(written(each)[0]) for each in ("Gemma3Text", "Gemma3"))
    assert replace(text, logit_cap=None) == whole
