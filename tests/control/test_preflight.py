"""`build --dry-run` and `doctor` refuse what `serve` would."""

import json
import shutil

import pytest
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from headrace.control.cli.main import main
from support.tiny_models import write_tiny_llm

WEIGHTS = "model.safetensors"
POOLED_LLM = {"source": "./tiny", "pooling": "last"}
VENDOR = {"openai": {"url": "http://127.0.0.1:1/v1", "key_env": "NO_SUCH_KEY"}, "weight": 0}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_tiny_llm(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def model(tmp_path, original):
    return shutil.copytree(original, tmp_path / "tiny")


def run(model, llm=None, gateway=None, **sections):
    config = {
        "models": {"llm": {"source": "./tiny"} | (llm or {})},
        "intents": {"chat": {"model": "llm"}},
        "gateway": {"http_port": 0, "grpc_port": 0, "metrics_port": 0} | (gateway or {}),
    }
    (path := model.parent / "config.yaml").write_text(json.dumps(config | sections))
    return [
        CliRunner().invoke(main, [*command, "--json", "-c", str(path)], catch_exceptions=False)
        for command in (["build", "--dry-run"], ["doctor"])
    ]


def without_a_tensor(model):
    tensors = {name: each.clone() for name, each in load_file(model / WEIGHTS).items()}
    del tensors["lm_head.weight"]
    save_file(tensors, model / WEIGHTS)


def without_a_shard(model):
    index = {"weight_map": {"a": WEIGHTS, "b": "model-2.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))


DAMAGE = {
    "does not exist": shutil.rmtree,
    "only safetensors are read": lambda at: (at / WEIGHTS).rename(at / "pytorch_model.bin"),
    "has num_beams": lambda at: (at / "generation_config.json").write_text('{"num_beams": 4}'),
    "cannot read": lambda at: (at / "tokenizer.json").write_text("{"),
    "is cut short": lambda at: (at / WEIGHTS).write_bytes((at / WEIGHTS).read_bytes()[:-9]),
    "Git LFS pointer": lambda at: (at / WEIGHTS).write_text("version https://git-lfs.github.com"),
    "lacks the tensor lm_head.weight": without_a_tensor,
    "has no model-2.safetensors": without_a_shard,
}


def test_sound_config_passes_both(model):
    assert [each.exit_code for each in run(model)] == [0, 0]


@pytest.mark.parametrize("cause", DAMAGE)
def test_damaged_checkpoint_is_refused(model, cause):
    DAMAGE[cause](model)
    assert [(each.exit_code, cause in each.output) for each in run(model)] == [(1, True)] * 2


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("which writes text", {"embedders": {"embed": {"source": "./tiny"}}}),
        ("must be a cross-encoder", {"rerankers": {"rerank": {"source": "./tiny"}}}),
        ("has no lost.onnx", {"embedders": {"embed": POOLED_LLM | {"file": "lost.onnx"}}}),
        ("neither a folder nor a Hub id", {"llm": {"source": "my/models/tiny"}}),
        ("lost.csv: cannot read it", {"llm": {"probes": {"prompts": "lost.csv"}}}),
        ("NO_SUCH_KEY", {"llm": {"pools": {"own": {"replicas": 1}, "vendor": VENDOR}}}),
        ("lost.json", {"gateway": {"keys_file": "lost.json"}}),
        ("TLS files", {"gateway": {"tls": {"certificate": "a.pem", "private_key": "b.pem"}}}),
        ("lost.json", {"classifier": {"head": "lost.json"}}),
        ("cannot run", {"embedders": {"embed": POOLED_LLM | {"file": WEIGHTS}}}),
    ],
)
def test_config_that_would_not_serve_is_refused(model, cause, settings):
    results = run(model, **settings)
    assert [(each.exit_code, cause in each.output) for each in results] == [(1, True)] * 2
