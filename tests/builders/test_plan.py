"""What a build refuses before it starts. These models have a config and no weights."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from headrace.builders.build.limits import weight_bytes
from headrace.builders.build.plan import BuildPlan, check_machine
from headrace.control.config_file import load_config
from headrace.core.errors import HeadraceError
from support.stand_ins import with_nvidia

CONFIGS = Path(__file__).parents[2] / "configs"
KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
LLAMAS = {
    "1B": (2048, 8192, 16, 32),
    "8B": (4096, 14336, 32, 32),
    "70B": (8192, 28672, 80, 64),
    "405B": (16384, 53248, 126, 128),
}
FP8 = {"type": "float", "num_bits": 8, "strategy": "tensor"}
STATIC = {
    "quant_method": "compressed-tensors",
    "config_groups": {"g": {"weights": FP8, "input_activations": FP8}},
}
DYNAMIC = {
    "quant_method": "compressed-tensors",
    "config_groups": {
        "g": {
            "weights": FP8 | {"strategy": "channel"},
            "input_activations": FP8 | {"strategy": "token", "dynamic": True},
        }
    },
}
API = {"runtime": "tensorrt-llm-api"}
QWEN2, QWEN3 = ({"architectures": [f"Qwen{each}ForCausalLM"]} for each in (2, 3))
MIXTRAL, GEMMA, PHI, OLMO = (
    {"architectures": [f"{each}ForCausalLM"]} for each in ("Mixtral", "Gemma3", "Phi3", "Olmo2")
)
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
LONG_ROPE = {"type": "longrope", "short_factor": [1] * 64, "long_factor": [2] * 64}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
BLOCKWISE = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def write_shape(folder, size, **settings):
    folder.mkdir()
    (folder / "tokenizer.json").touch()
    config = {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128256,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        **dict(zip(KEYS, LLAMAS[size], strict=True)),
    }
    (folder / "config.json").write_text(json.dumps(config | settings))
    return str(folder)


def plans(folder, config):
    (path := folder / "config.yaml").write_text(json.dumps(config))
    loaded = load_config(path)
    return [BuildPlan(loaded, path, pool, dry_run=False) for pool in loaded.built_pools]


def plan(folder, size="8B", shape=None, context_tokens=8192, **engine):
    model = {
        "source": write_shape(folder / "model", size, **shape or {}),
        "context_tokens": context_tokens,
        "engine": {"runtime": "tensorrt-llm"} | engine,
    }
    return plans(folder, {"models": {"chat": model}})[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel": 3}, "models.chat: tensor_parallel is 3, .* use 1, 2, 4 or 8"),
        ({"pipeline_parallel": 3}, "the model has 32 layers"),
        ({"size": "70B"}, "weights take 141 GB of each 80 GB GPU"),
        ({"size": "70B", "quantization": {}}, "leaves a cache of 1.... tokens, and it needs 65536"),
        ({"context_tokens": 200_000}, "above the model's 131072"),
        ({"max_batch_size": 1024, "speculation": True}, "must be at least 16384"),
        ({"max_batch_tokens": 1000}, "a multiple of 32"),
        ({"quantization": {"kv_cache": True}}, "FP8 cache .* use the runtime tensorrt-llm-api"),
        ({"quantization": {"keep": ["layers.0"]}, "pipeline_parallel": 2}, "pipeline stages"),
        ({"shape": QWEN2, "quantization": {}}, "Qwen2 with per-channel FP8 attention"),
        ({"shape": QWEN3, "quantization": {}}, "Qwen3 with per-channel FP8 attention"),
        ({"shape": OLMO}, "Olmo2ForCausalLM, .* engine.runtime: tensorrt-llm-api"),
        (API | {"shape": OLMO, "quantization": {}}, "Olmo2ForCausalLM, .* no engine.quantization"),
        (API | {"shape": OLMO, "context_tokens": 200_000}, "above the model's 131072"),
        ({"shape": MIXTRAL}, "weights take 95 GB"),
        ({"shape": MIXTRAL, "quantization": {}}, "experts in per-channel FP8"),
        (API | {"shape": MIXTRAL, "quantization": {}}, "experts in per-channel FP8"),
        ({"shape": GEMMA | LINEAR}, "Gemma 3 with RoPE scaling.* tensorrt-llm-api"),
        ({"shape": GEMMA, "quantization": {}}, "Gemma3ForCausalLM in per-channel FP8"),
        ({"shape": GEMMA, "speculation": True}, "speculation with Gemma"),
        ({"shape": PHI | {"rope_scaling": LONG_ROPE}}, "longrope RoPE scaling.* tensorrt-llm-api"),
        ({"quantization": {}, "speculation": True}, "speculation with per-channel FP8 attention"),
        (API | {"speculation": True, "pipeline_parallel": 2}, "speculate across pipeline stages"),
        (API | {"shape": {"quantization_config": DYNAMIC}}, "per-channel compressed-tensors"),
        (
            API | {"shape": {"quantization_config": MODELOPT | {"ignore": ["*.k_proj"]}}},
            "only some of q, k and v",
        ),
        ({"shape": {"quantization_config": MODELOPT}, "quantization": {}}, "is FP8 already"),
        ({"shape": {"quantization_config": BLOCKWISE}}, "only the runtime tensorrt-llm-api"),
        ({"shape": {"quantization_config": {"quant_method": "awq"}}}, r"cannot read \(awq\)"),
        (
            {"shape": {"quantization_config": STATIC}, "runtime": "tensorrt-llm-api"},
            "static per-tensor compressed-tensors; use the runtime tensorrt-llm or torch",
        ),
    ],
)
def test_mistake_is_caught_before_any_work(tmp_path, options, message):
    with pytest.raises(HeadraceError, match=message):
        plan(tmp_path, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"shape": QWEN3},
        {"shape": QWEN3 | {"quantization_config": MODELOPT}},
        {"shape": QWEN2, "quantization": {"attention": False}, "speculation": True},
    ],
)
def test_qwen_is_compiled(tmp_path, options):
    assert plan(tmp_path, **options).steps[-1].kind == "compile"


@pytest.mark.parametrize(
    "shape",
    [
        OLMO,
        {"architectures": ["NewForConditionalGeneration"], "hidden_size": None, "text_config": {}},
        {"hidden_act": "relu2"},
        {"quantization_config": MODELOPT | {"quant_algo": "NVFP4"}},
    ],
)
def test_llm_api_takes_what_the_gate_cannot_score(tmp_path, shape):
    found = plan(tmp_path, shape=shape, tensor_parallel=3, **API)
    assert not found.steps
    assert found.llms["chat"].unscored.startswith("the gate does not compute")


def test_what_would_need_the_scores_or_the_size_of_such_a_model_is_refused(tmp_path):
    model = {"source": write_shape(tmp_path / "model", "1B", **OLMO), "engine": API}
    with pytest.raises(HeadraceError, match=r"gate\.max_perplexity cannot be checked"):
        plans(tmp_path, {"models": {"a": model | {"gate": {"max_perplexity": 9}}}})
    with pytest.raises(HeadraceError, match=r"set engine\.kv_cache_tokens"):
        plans(tmp_path, {"models": {"a": model, "b": model}})
    model["engine"] = API | {"kv_cache_tokens": 4096}
    assert plans(tmp_path, {"models": {"a": model, "b": model}})[0].settled.keys() == {"a", "b"}


def test_nvidias_two_runtimes_cannot_share_a_pool(tmp_path):
    shape = {"source": write_shape(tmp_path / "model", "1B"), "context_tokens": 8192}
    models = {"a": shape | {"engine": {"runtime": "tensorrt-llm"}}, "b": shape | {"engine": API}}
    with pytest.raises(HeadraceError, match="cannot share a server"):
        plans(tmp_path, {"models": models})


@pytest.mark.parametrize(
    ("capability", "message"), [("8.0", "need compute capability 8.9"), ("10.0", "per-tensor")]
)
def test_gpu_that_cannot_compile_the_recipe_stops_the_build(
    tmp_path, monkeypatch, capability, message
):
    monkeypatch.setenv("PATH", with_nvidia()["PATH"])
    monkeypatch.setenv("STAND_IN_CAPABILITY", capability)
    with pytest.raises(HeadraceError, match=f"models.chat: .*{message}"):
        check_machine([plan(tmp_path, quantization={})])


def test_fp8_source_is_scored_alone_and_not_quantized(tmp_path):
    steps = plan(tmp_path, shape={"quantization_config": STATIC}).steps
    assert [step.kind for step in steps] == ["baseline", "convert", "compile"]
    assert "--baseline" not in steps[0].command


def test_weights_are_sized_like_the_real_model(tmp_path):
    assert weight_bytes(plan(tmp_path).llms["chat"].architecture) == pytest.approx(
        16.06e9, rel=1e-3
    )


def test_full_disk_stops_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5e9))
    with pytest.raises(HeadraceError, match=r"needs 9\.1 GB .* has 5\.0 GB free"):
        check_machine([plan(tmp_path, runtime="torch", quantization={})])


@pytest.mark.parametrize(
    ("name", "held"),
    [
        ("grammar", [["corrector"]]),
        ("cluster", [["chat"], ["chat"]]),
        (
            "search",
            [["llama-8b"], ["llama-70b"], ["llama-405b"], ["embed", "rerank", "classifier"]],
        ),
    ],
)
def test_example_configs_pass_every_check(tmp_path, name, held):
    config = yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())
    for key, model in config["models"].items():
        size = next(size for size in LLAMAS if f"-{size}-" in model["source"])
        fp8 = {"quantization_config": MODELOPT} if model["source"].endswith("FP8") else {}
        model["source"] = write_shape(tmp_path / key, size, **fp8)
    assert [[*each.llms, *each.encoders] for each in plans(tmp_path, config)] == held
