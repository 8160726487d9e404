import json

import huggingface_hub
import pytest

from headrace.core.checkpoint import Architecture
from headrace.core.config.schema import Checkpoint
from headrace.core.errors import SetupError
from headrace.core.hub import fetch_llm, fetch_text_files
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
        ({"rope_scaling": {"type": "axial"}}, "axial RoPE scaling"),
        ({"hidden_act": "gelu"}, "the activation gelu"),
    ],
)
def test_model_that_would_be_computed_wrongly_is_refused(tmp_path, settings, cause):
    with pytest.raises(SetupError, match=cause):
        read(tmp_path, **settings)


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
