"""What a checkpoint's folder holds is computed, or refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.builders.quality.forward import Scorer
from headrace.builders.weight_files import check_llm_files
from headrace.core.config.models import Checkpoint
from headrace.core.errors import SetupError
from headrace.core.requests import TokenRequest
from headrace.runtime.engine.loading import load_engine
from headrace.runtime.engine.options import EngineOptions
from headrace.runtime.llm_api.checkpoint import write_view
from support.families import greedy
from support.tiny_models import run, write_tiny_model

PROMPT = [5, 6, 7, 8]
LAYER = "model.layers.1"


@pytest.fixture
def model(tmp_path):
    (tmp_path / "tokenizer.json").touch()
    return write_tiny_model(tmp_path, tie_word_embeddings=True)


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: each.clone() for name, each in tensors.items() if each is not None}
    save_file(kept, folder / "model.safetensors")


def answer(folder):
    return run(load_engine(folder, EngineOptions()), TokenRequest(PROMPT, 6))[0]


def test_head_in_the_checkpoint_counts_though_the_config_says_tied(tmp_path, model):
    tied = greedy(model, PROMPT, 6)[0]
    model.lm_head.weight = torch.nn.Parameter(torch.randn(300, 64))
    edit_tensors(tmp_path, {"lm_head.weight": model.lm_head.weight.data})
    assert answer(tmp_path) == greedy(model, PROMPT, 6)[0] != tied
    (view := tmp_path.with_name(f"{tmp_path.name}-view")).mkdir()
    write_view(tmp_path, view)
    assert json.loads((view / "config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    "changes",
    [
        lambda table: {"model.embed_tokens.weight": None, "lm_head.weight": table},
        lambda table: {f"{LAYER}.self_attn.rotary_emb.inv_freq": table[0, :8]},
        lambda table: {f"{LAYER}.self_attn.q_scale": table[0, :1]},
        lambda table: {"v_head.summary.weight": table[:1]},
    ],
    ids=[
        "only the head of a tied pair",
        "a saved buffer",
        "an unused scale",
        "a head for training",
    ],
)
def test_tensors_that_change_no_answer_are_taken(tmp_path, model, changes):
    edit_tensors(tmp_path, changes(model.lm_head.weight.data))
    check_llm_files(Checkpoint(source=str(tmp_path)))
    assert answer(tmp_path) == greedy(model, PROMPT, 6)[0]


def test_shards_of_an_earlier_save_are_passed_over_as_in_transformers(tmp_path, model):
    write_tiny_model(earlier := tmp_path / "earlier", max_shard_size="100KB")
    for path in earlier.glob("model*"):
        shutil.copy(path, tmp_path)
    assert answer(tmp_path) == greedy(model, PROMPT, 6)[0]


READERS = [
    answer,
    lambda folder: Scorer(folder, [PROMPT]),
    lambda folder: check_llm_files(Checkpoint(source=str(folder))),
]


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        (f"{LAYER}.self_attn.q_proj.bias", [64], "gives no use"),
        (f"{LAYER}.self_attn.q_norm.weight", [16], "gives no use"),
        (f"{LAYER}.mlp.up_proj.pre_quant_scale", [64], "gives no use"),
        ("model.layers.2.mlp.up_proj.weight", [96, 64], "gives no use"),
        ("model.norm.bias", [64], "gives no use"),
        ("lm_head.bias", [300], "gives no use"),
        (f"base_model.model.{LAYER}.mlp.up_proj.lora_A.weight", [4, 64], "merge the adapter"),
        (f"{LAYER}.self_attn.k_proj.weight", [64, 64], r"asks for \[32, 64\]"),
        ("model.embed_tokens.weight", [290, 64], r"asks for \[300, 64\]"),
        (f"{LAYER}.post_attention_layernorm.weight", None, "save it again"),
    ],
)
def test_tensor_that_does_not_fit_the_config_is_refused(tmp_path, model, name, shape, message):
    edit_tensors(tmp_path, {name: shape and torch.ones(shape)})
    for read in READERS:
        with pytest.raises(SetupError, match=f"{name}.*{message}"):
            read(tmp_path)


def test_fp8_weights_that_the_config_does_not_scale_are_refused(tmp_path, model):
    table = model.lm_head.weight.data.to(torch.float8_e4m3fn)
    edit_tensors(tmp_path, {"model.embed_tokens.weight": table, "lm_head.weight": table.float()})
    with pytest.raises(SetupError, match=r"embed_tokens\.weight is FP8"):
        answer(tmp_path)


def test_adapter_beside_the_base_weights_is_refused(tmp_path, model):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    for read in (*READERS, lambda folder: write_view(folder, folder)):
        with pytest.raises(SetupError, match=r"adapter_config\.json.* under `adapters`"):
            read(tmp_path)
