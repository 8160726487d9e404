"""The FP8 builders on each family, with the real ModelOpt."""

import json
import subprocess

import modelopt.torch.export.model_config_export as modelopt_export
import modelopt.torch.quantization as modelopt
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.builders.quality.forward import Scorer
from headrace.builders.quantize import modelopt_config, quantize, share_fused_scales
from headrace.builders.recipes import planned_format
from headrace.builders.tensorrt.checkpoint import convert
from headrace.builders.tensorrt.engine import BuiltEngine
from headrace.builders.tensorrt.model_config import engine_parameters
from headrace.core.checkpoint import Architecture
from headrace.core.config.engines import EngineSettings, Quantization
from headrace.core.text.tokenizer import Tokenizer
from support.families import SETTINGS, WINDOW, YARN, write_family
from support.models import write_sentencepiece_model
from support.stand_ins import with_nvidia

TEXT = "the quick brown fox jumps over the lazy dog"
TOKENS = [list(range(5, 45))]
COMPILABLE = {
    "Gemma3Text": {"rope_scaling": None, "final_logit_softcapping": None},
    "Phi3": {"rope_scaling": None, "partial_rotary_factor": 1.0},
    "Qwen3Moe": {"mlp_only_layers": []},
}


def write(folder, family, **changes):
    (source := folder / "source").mkdir()
    write_sentencepiece_model(source)
    (model := write_family(source, family, **changes).to(torch.bfloat16)).save_pretrained(source)
    return source, model


def recipe(folder, name, **options):
    (folder / "texts.txt").write_text(TEXT)
    return Quantization(recipe=name, calibration=str(folder / "texts.txt"), **options)


def quantized(source, name, **options):
    quantize(source, out := source.with_name("fp8"), recipe(source.parent, name, **options), iter)
    return out


def fp8_names(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name for name, each in tensors.items() if each.dtype == torch.float8_e4m3fn}


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        *((each, "per-channel", {}) for each in SETTINGS),
        ("GraniteMoe", "per-tensor", {"attention": False}),
        ("Mixtral", "per-tensor", {"keep": ["1.block_sparse_moe"], "kv_cache": True}),
        ("Phi3", "per-tensor", {"keep": ["0.mlp"], "kv_cache": True}),
    ],
    ids=str,
)
def test_every_projection_is_fp8_and_the_model_is_the_same(tmp_path, family, name, options):
    source, _ = write(tmp_path, family)
    out, model = quantized(source, name, **options), Architecture.read(source)
    kept = planned_format(recipe(tmp_path, name, **options), model).kept
    assert fp8_names(out) == {
        f"{block}.{each}.weight"
        for block, names in model.blocks.items()
        for each in names
        if block not in kept
    }
    divergence = Scorer(out, TOKENS).score(Scorer(source, TOKENS).score()).divergence
    assert 0 < torch.tensor(divergence).median() < 0.15


def test_stacked_experts_get_the_scale_of_their_largest_input(tmp_path):
    source, model = write(tmp_path, "GraniteMoe")
    module, seen = "model.layers.1.block_sparse_moe.output_linear", []
    model.get_submodule(module).register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    model(torch.tensor([Tokenizer(source).encode(TEXT)]))
    tensors = load_file(quantized(source, "per-tensor") / "model.safetensors")
    largest = seen[0].abs().max().item()
    assert float(tensors[f"{module}.input_scale"]) == pytest.approx(largest / 448, rel=0.05)


def test_own_head_of_a_tied_model_is_quantized_and_compiled_with_it(tmp_path):
    source, _ = write(tmp_path, "Llama", tie_word_embeddings=True)
    head = torch.randn(300, 64).bfloat16()
    tensors = {name: x.clone() for name, x in load_file(source / "model.safetensors").items()}
    save_file(tensors | {"lm_head.weight": head}, source / "model.safetensors", {"format": "pt"})
    convert(quantized(source, "per-channel"), tmp_path / "out", 1, 1)
    found = load_file(tmp_path / "out/rank0.safetensors")
    assert found["lm_head.weight"].equal(head)
    assert found["transformer.vocab_embedding.weight"].equal(tensors["model.embed_tokens.weight"])


@pytest.mark.parametrize(
    ("family", "kind", "slices", "changes"),
    [
        ("Mixtral", "llama", 2, {"num_local_experts": 4}),
        ("Qwen3Moe", "qwen", 2, {"num_experts": 4}),
        ("Gemma3Text", "gemma3", 2, {}),
        ("Phi3", "phi3", 1, {}),
    ],
)
def test_tensorrt_tensors_equal_modelopts_own(tmp_path, monkeypatch, family, kind, slices, changes):
    """It pads the weights of an odd number of experts, and cuts Phi-3's `fc` between its halves."""
    source, model = write(tmp_path, family, **COMPILABLE.get(family, {}) | changes)
    convert(quantized(source, "per-tensor"), ours := tmp_path / "ours", slices, 1)
    planned = planned_format(recipe(tmp_path, "per-tensor"), Architecture.read(source))
    model = type(model).from_pretrained(source, dtype=torch.bfloat16)
    tokens = torch.tensor([Tokenizer(source).encode(TEXT)])
    modelopt.quantize(model, modelopt_config(planned), lambda model: model(tokens))
    share_fused_scales(model)
    # For all but Llama's class, it asks TensorRT-LLM itself for the config.
    config = {"architecture": "", "quantization": {}, "share_embedding_table": False}
    monkeypatch.setattr(modelopt_export, "convert_to_tensorrt_llm_config", lambda *_, **__: config)
    ranks = modelopt_export.torch_to_tensorrt_llm_checkpoint(model, kind, torch.bfloat16, slices, 1)
    for rank, (_, expected, *_) in enumerate(ranks):
        found = load_file(ours / f"rank{rank}.safetensors")
        assert found.keys() == expected.keys() | {"lm_head.weight"}
        for name, tensor in expected.items():
            assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
            # ModelOpt's two exporters divide in different precisions, so a few round apart.
            is_fp8 = tensor.dtype == torch.float8_e4m3fn
            near = {"rtol": 1 / 8, "atol": 2**-9} if is_fp8 else {}
            torch.testing.assert_close(found[name].float(), tensor.float(), msg=name, **near)
    assert rank == slices - 1


def test_each_rank_of_phi_3_holds_a_slice_of_every_joined_projection(tmp_path):
    source, model = write(tmp_path, "Phi3", **COMPILABLE["Phi3"])
    convert(source, tmp_path / "out", 2, 1)
    found, layer = load_file(tmp_path / "out/rank1.safetensors"), model.model.layers[0]
    gate, up = (each.chunk(2)[1] for each in layer.mlp.gate_up_proj.weight.chunk(2))
    assert found["transformer.layers.0.mlp.fc.weight"].equal(torch.cat([up, gate]))
    heads = [each.chunk(2)[1] for each in layer.self_attn.qkv_proj.weight.split([64, 32, 32])]
    assert found["transformer.layers.0.attention.qkv.weight"].equal(torch.cat(heads))


def test_granites_stacked_experts_are_laid_out_as_mixtrals_are(tmp_path):
    source, model = write(tmp_path, "GraniteMoe")
    convert(source, tmp_path / "out", 2, 1)
    found = load_file(tmp_path / "out/rank1.safetensors")
    mixture = model.model.layers[0].block_sparse_moe
    gates, ups = (each.chunk(2, 1)[1] for each in mixture.input_linear.weight.chunk(2, 1))
    assert found["transformer.layers.0.mlp.fc.weight"].equal(torch.cat([ups, gates], 1))
    downs = mixture.output_linear.weight.chunk(2, 2)[1]
    assert found["transformer.layers.0.mlp.proj.weight"].equal(downs)


@pytest.mark.parametrize(
    ("family", "expected", "windows"),
    [
        ("Ministral", {"architecture": "MistralForCausalLM"}, f"{WINDOW},256"),
        ("Qwen2", {"rotary_scaling": YARN | {"beta_fast": 32, "beta_slow": 1}}, f"256,{WINDOW}"),
        (
            "Qwen3Moe",
            {"qwen_type": "qwen3_moe", "moe_intermediate_size": 48, "hidden_act": "swiglu"}
            | {"moe": {"num_experts": 5, "top_k": 3, "normalization_mode": 0}},
            None,
        ),
        (
            "GraniteMoe",
            {"attention_multiplier": 1.6, "embedding_multiplier": 3, "residual_multiplier": 0.6}
            | {"output_multiplier_scale": 0.5},
            None,
        ),
        (
            "Gemma3Text",
            {"query_pre_attn_scalar": 12, "_sliding_window_pattern": 2}
            | {"rotary_base": 900, "rope_local_base_freq": 50},
            f"{WINDOW},256",
        ),
        ("Phi3", {"hidden_act": "swiglu"}, f"{WINDOW},{WINDOW}"),
    ],
)
def test_engine_and_its_server_are_told_of_each_feature(tmp_path, family, expected, windows):
    source, _ = write(tmp_path, family, **COMPILABLE.get(family, {}))
    convert(source, out := tmp_path / "out", 1, 1)
    config = json.loads((out / "config.json").read_text())
    assert {key: config[key] for key in expected} == expected
    command = ["trtllm-build", f"--checkpoint_dir={out}", f"--output_dir={out / 'engine'}"]
    subprocess.run(command, env=with_nvidia(), check=True)
    parameters = engine_parameters("engine", BuiltEngine.read(out / "engine"), EngineSettings())
    assert parameters.get("max_attention_window_size") == windows
