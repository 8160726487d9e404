import json
from random import Random

import huggingface_hub
import pytest

from headrace.core.checkpoint import Architecture
from headrace.core.config.models import Checkpoint
from headrace.core.decoder_settings import text_settings
from headrace.core.errors import SetupError
from headrace.core.families import FAMILIES
from headrace.core.hub import fetch_llm, fetch_text_files
from headrace.core.rope import older_spelling
from support.models import SMALL

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 8,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 8,
}
GEMMA, MIXTRAL, PHI, QWEN2, QWEN3_MOE = (
    {"architectures": [f"{each}ForCausalLM"], "num_key_value_heads": 2}
    for each in ("Gemma3", "Mixtral", "Phi3", "Qwen2", "Qwen3Moe")
)
LONG_ROPE = {"type": "longrope", "short_factor": [1, 1], "long_factor": [2, 3]}
LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 6}


def read(folder, **settings):
    (folder / "config.json").write_text(json.dumps(LLAMA | settings))
    return Architecture.read(folder)


def test_rope_base_is_found_where_transformers_4_and_5_save_it(tmp_path):
    new = read(tmp_path, rope_parameters={"rope_theta": 5e5, "rope_type": "default"})
    assert new == read(tmp_path, rope_theta=5e5)
    assert new.ropes[0].rope_theta == 5e5


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "the architecture GPT2LMHeadModel"),
        ({"architectures": ["BertModel"]}, "an encoder goes under `embedders`"),
        ({"rope_scaling": {"type": "axial"}}, "axial RoPE scaling"),
        ({"hidden_act": "gelu"}, "the activation gelu"),
        ({"partial_rotary_factor": 0.5}, "has partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"0": {"head_dim": 2}}}, "per_layer_config"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        (GEMMA | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (GEMMA | {"layer_types": ["linear_attention"]}, "layers of the type linear_attention"),
        (GEMMA | {"layer_types": []}, "an entry for each"),
        ({"hidden_size": "8"}, "hidden_size must be a whole number above 0, and is '8'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be from 0 to 4096"),
        ({"num_key_value_heads": 3}, "a multiple of num_key_value_heads"),
        ({"head_dim": 5}, "must be even"),
        ({"rope_scaling": "yarn"}, "must be objects"),
        ({"rope_scaling": {"type": "linear"}}, "linear RoPE scaling needs factor"),
        ({"rope_scaling": {"type": "yarn", "factor": "4"}}, "factor must be a number"),
        ({"rope_scaling": LONG_ROPE | {"long_factor": [1]}}, "must each have 2 numbers"),
        (MIXTRAL | {"num_experts_per_tok": 9}, "above the number of experts"),
        ({"quantization_config": "fp8"}, "quantization_config"),
    ],
)
def test_model_that_would_be_computed_wrongly_is_refused(tmp_path, settings, cause):
    with pytest.raises(SetupError, match=cause):
        read(tmp_path, **settings)


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        (
            GEMMA
            | {"rope_theta": 9e5, "rope_local_base_freq": 20.0, "rope_scaling": LINEAR}
            | {"num_hidden_layers": 2, "sliding_window_pattern": 2},
            GEMMA
            | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
            | {
                "rope_parameters": {
                    "full_attention": LINEAR | {"rope_theta": 9e5},
                    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
                }
            },
        ),
        (
            PHI
            | {"head_dim": 8, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 4}
            | {"rope_scaling": LONG_ROPE | {"type": "su"}},
            PHI
            | {"head_dim": 8, "original_max_position_embeddings": 4}
            | {
                "rope_parameters": LONG_ROPE
                | {"rope_type": "longrope", "partial_rotary_factor": 0.5}
            },
        ),
        (
            {"rope_theta": 5e5, "rope_scaling": YARN},
            {"rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}, "rope_scaling": YARN},
        ),
        (QWEN3_MOE | {"num_experts": 16}, QWEN3_MOE | {"num_local_experts": 16}),
    ],
    ids=["Gemma 3", "Phi-3", "YaRN added by hand", "Qwen's experts"],
)
def test_transformers_4_and_5_describe_the_same_model(tmp_path, older, newer):
    assert read(tmp_path, **older) == read(tmp_path, **newer)
    restated = newer | older_spelling(text_settings(LLAMA | newer)) | {"rope_parameters": None}
    assert read(tmp_path, **restated) == read(tmp_path, **older)


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({"rope_scaling": YARN}, 24),
        ({"rope_scaling": LINEAR}, 64),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, 8),
        (GEMMA | {"rope_scaling": LINEAR}, 8),
        ({"architectures": ["Gemma3ForConditionalGeneration"], "text_config": {}}, 131_072),
    ],
)
def test_context_is_stretched_by_scaling(tmp_path, settings, tokens):
    assert read(tmp_path, **settings).context_tokens == tokens


def test_only_what_the_model_uses_is_read(tmp_path):
    unused = {"sliding_window": 2, "attn_logit_softcapping": 5, "num_local_experts": "many"}
    assert read(tmp_path, **unused) == read(tmp_path)
    assert read(tmp_path, **QWEN2, sliding_window=0, max_window_layers=0).windows == (None,)


def test_model_type_decides_the_family_as_in_transformers(tmp_path):
    settings = {"model_type": "mistral", "sliding_window": 2, "num_key_value_heads": 2}
    assert read(tmp_path, **settings).windows == (2,)


def test_any_damage_to_a_config_is_read_or_refused_in_words(tmp_path):
    source, refused = Random(0), 0
    junk = [None, True, -1, 0, 1, 3, 0.5, 1e300, 10**40, float("nan"), "x", [], [1], {}, {"a": 1}]
    for _ in range(1500):
        family = source.choice(list(FAMILIES.values()))
        rope = dict(source.choice([LINEAR, YARN, LONG_ROPE, {}]))
        settings = {"architectures": [family.name], "num_key_value_heads": 2, "rope_scaling": rope}
        target, keys = source.choice(
            [
                (settings, [*family.defaults, "rope_parameters", "text_config"]),
                (rope, [*rope, "type"]),
            ]
        )
        target[source.choice(keys)] = source.choice(junk)
        try:
            assert read(tmp_path, **settings).context_tokens > 0
        except SetupError:
            refused += 1
    assert 500 < refused < 1400


def test_folder_without_weights_says_what_is_missing(tmp_path):
    read(tmp_path)
    with pytest.raises(SetupError, match=r"has no model\*\.safetensors"):
        fetch_llm(Checkpoint(source=str(tmp_path)))


def test_offline_mode_uses_the_cache_and_explains_a_miss(monkeypatch):
    cached = fetch_text_files(Checkpoint(source=SMALL))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert fetch_text_files(Checkpoint(source=SMALL)) == cached
    with pytest.raises(SetupError, match="HF_HUB_OFFLINE is set"):
        fetch_text_files(Checkpoint(source="headrace/never-downloaded"))
