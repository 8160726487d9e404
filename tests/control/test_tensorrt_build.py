"""TensorRT-LLM builds of a tiny model, with stand-ins for its tools, and real Triton."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from headrace.builders.build.gate import judge_llm
from headrace.builders.build.plan import BuildPlan
from headrace.builders.quality.report import judge
from headrace.builders.quality.scores import Scores
from headrace.builders.quality.served import generate
from headrace.builders.repository.files import Built, repository_files, write_repository
from headrace.builders.repository.reading import config_paths, read_config
from headrace.builders.store import Manifest, Store, in_use
from headrace.builders.tensorrt.engine import BuiltEngine
from headrace.control.config_file import load_config
from headrace.control.local.probe import probe_repository
from headrace.control.local.server import run_triton
from headrace.core.config.engines import EngineSettings, Gate
from headrace.core.config.models import Checkpoint
from headrace.core.contracts import text
from headrace.core.contracts.encoders import INTENT
from headrace.core.hub import fetch_encoder, fetch_llm
from headrace.core.requests import TokenRequest
from headrace.scheduler.fleet.model_configs import parameter
from support.client import Client, metric, tensor_request, text_request
from support.python_models import repository_of
from support.served import HEADRACE, headrace
from support.stand_ins import FOLDER, with_nvidia
from support.tiny_models import write_tiny_llm

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorrt")
    write_tiny_llm(folder / "tiny")
    (folder / "texts.txt").write_text("the quick brown fox jumps over the lazy dog")
    return folder


def command(folder, *, probe=False, **engine):
    engine = {"runtime": "tensorrt-llm", "tensor_parallel": 2, "max_batch_size": 8} | engine
    gate = {"texts": "texts.txt", "max_perplexity": 1e6, "min_accuracy": 0}  # it is random
    model = {"source": "tiny", "engine": engine, "gate": gate}
    (folder / "config.yaml").write_text(json.dumps({"models": {"llm": model}}))
    return ["build", "-c", folder / "config.yaml", "--json", "--probe" if probe else "--no-probe"]


def built(folder, env=None, **engine):
    result = headrace(*command(folder, **engine), env=env or with_nvidia())
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["pools"][0]


@pytest.fixture(scope="module")
def first(folder):
    return built(folder, speculation=True)


def test_config_and_launch_follow_the_built_engine(first):
    assert first["ran"] == ["baseline", "convert", "compile", "assemble"]
    config = read_config(Path(first["folder"], "repository/llm/config.pbtxt"))
    assert config.backend == "tensorrtllm"
    assert parameter(config, "decoding_mode") == "lookahead"
    assert parameter(config, "gpu_device_ids") == "0,1"
    launch = headrace("repository", "launch", first["folder"], "--dry-run").stdout
    leader, follower = launch.split(" : ")
    assert leader.startswith("mpirun")
    assert "--bind-to none" in leader
    assert "--load-model" not in leader
    assert "--load-model=llm" in follower


def test_engine_has_the_vocabulary_and_every_end_token_for_xgrammar(folder, first):
    path = Path(first["folder"], "repository/llm/1/engine/xgrammar_tokenizer_info.json")
    info = json.loads(path.read_text())
    assert info["tokenizer_str"] == (folder / "tiny/tokenizer.json").read_text()
    assert info["encoded_vocab"][:5] == ["", "", "", "", "<0x00>"]  # special tokens are no text
    assert info["encoded_vocab"][-1] == "▁the"
    assert info["stop_token_ids"] == [2]


def test_only_what_changed_is_done_again(folder, first):
    assert built(folder, speculation=True, max_batch_size=4)["ran"] == ["compile", "assemble"]
    assert built(folder, speculation=True, prefix_reuse=False)["ran"] == ["assemble"]
    other_gpu = with_nvidia(STAND_IN_CAPABILITY="8.9")
    assert built(folder, other_gpu, speculation=True)["ran"] == ["compile", "assemble"]


def test_check_notices_another_gpu_and_a_changed_file(first):
    def check(**variables):
        return headrace("repository", "check", first["folder"], env=with_nvidia(**variables))

    assert check().returncode == 0
    assert "compute capability 9.0, and this GPU has 8.9" in check(STAND_IN_CAPABILITY="8.9").stdout
    Path(first["folder"], "repository/llm/1/text/tokenizer.json").write_text("{}")
    assert "llm/1/text/tokenizer.json has changed" in check().stdout


def test_tools_failure_shows_its_last_lines_and_its_log(folder, first):
    before = Store(folder / "config.build").history("local")
    result = headrace(
        *command(folder, max_batch_size=3), env=with_nvidia(STAND_IN_FAILURE="no memory")
    )
    assert "the compile step failed (status 1)" in result.stderr
    assert "  building\n  no memory\n" in result.stderr
    assert Path(re.search(r"whole log is (.*)", result.stderr)[1]).exists()
    assert Store(folder / "config.build").history("local") == before


def test_killed_and_concurrent_builds_damage_nothing(folder, first):
    (hold := folder / "hold").touch()
    arguments = [HEADRACE, *command(folder, max_batch_size=5)]
    env = with_nvidia(STAND_IN_WAIT=str(hold))
    killed = subprocess.Popen(arguments, env=env, start_new_session=True)
    while not any(folder.glob("config.build/cache/compile-*.draft")):
        time.sleep(0.05)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.wait()
    rivals = [subprocess.Popen(arguments, env=env, stdout=subprocess.PIPE) for _ in range(2)]
    hold.unlink()
    (version,) = {json.loads(each.communicate()[0])["pools"][0]["folder"] for each in rivals}
    assert headrace("repository", "check", version).returncode == 0
    assert not any(folder.glob("config.build/**/*draft*"))


def test_prune_keeps_the_current_and_the_running_and_their_steps(folder, first):
    last = built(folder, max_batch_size=6)
    store = Store(folder / "config.build")
    with in_use(Path(first["folder"])):
        assert store.prune(keep=1)
    assert store.history("local").versions == [first["version"], last["version"]]
    assert len([path for path in store.cache.glob("compile-*") if path.is_dir()]) == 2
    assert built(folder, max_batch_size=6)["ran"] == []
    listed = json.loads(
        headrace("repository", "list", "-c", folder / "config.yaml", "--json").stdout
    )
    assert [each["current"] for each in listed] == [True, False]


def test_runtime_that_disagrees_with_the_baseline_fails_the_probe(folder, first):
    (path,) = folder.glob("config.build/cache/baseline-*/scores.npz")
    scores = Scores.load(path)
    scores.top_ids = scores.top_ids[:, ::-1]
    scores.save(path)
    result = headrace(*command(folder, probe=True, runtime="torch", tensor_parallel=1))
    assert "llm failed its probe, and nothing was published: agreement is 0" in result.stderr


async def test_llm_api_repository_serves_tokens_and_gauges_in_real_triton(tmp_path, folder, first):
    version = built(folder, runtime="tensorrt-llm-api", tensor_parallel=1, speculation=True)
    repository = shutil.copytree(Path(version["folder"], "repository"), tmp_path / "repository")
    script = repository / "llm/1/model.py"  # a stub ignores PYTHONPATH
    script.write_text(f"import sys; sys.path.append({str(FOLDER)!r})\n{script.read_text()}")
    async with run_triton(repository, {}) as server:
        await server.ready()
        answers = await generate(server.address.grpc, "llm", [TokenRequest([20], 3, stream=True)])
        name = "nv_trt_llm_request_metrics"
        assert await metric(server.address.metrics, name, request_type="max") == 8
    assert answers == [[21, 22, 23]]


def test_family_that_only_tensorrt_llm_knows_is_built_and_judged_by_its_probe(tmp_path):
    write_tiny_llm(tmp_path / "olmo", family="Olmo2")
    (tmp_path / "texts.txt").write_text("the quick brown fox jumps over the lazy dog")
    model = {"source": "olmo", "engine": {"runtime": "tensorrt-llm-api"}}
    model["gate"] = {"texts": "texts.txt"}
    (config := tmp_path / "config.yaml").write_text(json.dumps({"models": {"llm": model}}))
    first = headrace("build", "-c", config, "--json", "--no-probe", env=with_nvidia())
    assert "llm is not scored, as the gate does not compute the architecture" in first.stderr
    folder = Path(json.loads(first.stdout)["pools"][0]["folder"])
    assert Manifest.read(folder).models["llm"].gate["passed"] is None

    plan = BuildPlan(load_config(config), config, folder.parent.name, dry_run=False)
    repository = shutil.copytree(folder / "repository", tmp_path / "repository")
    script = repository / "llm/1/model.py"  # a stub ignores PYTHONPATH
    script.write_text(f"import sys; sys.path.append({str(FOLDER)!r})\n{script.read_text()}")
    (failure,) = judge(probe_repository(plan, repository)["llm"], Gate()).failures
    assert failure.startswith("accuracy is 0")

    write_tiny_llm(tmp_path / "olmo", family="Olmo2", num_hidden_layers=1)
    plan = BuildPlan(load_config(config), config, plan.pool, dry_run=False)
    (failure,) = judge_llm(plan, "llm", None).failures
    assert "which is better is unknown" in failure


def test_dry_run_needs_no_tool_and_no_model(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HEADRACE_STORE": str(tmp_path / "store")}
    result = headrace("build", "-c", CONFIGS / "search.yaml", "--dry-run", env=offline)
    assert result.stdout.count("trtllm-build --checkpoint_dir=convert-") == 2
    assert "Not checked: cannot download meta-llama/Llama-3.1-70B-Instruct" in result.stdout
    assert not (tmp_path / "store").exists()


def test_doctor_checks_the_installed_tools(folder):
    command(folder)
    checks = json.loads(
        headrace("doctor", "-c", folder / "config.yaml", "--json", env=with_nvidia()).stdout
    )
    passed = {each["check"] for each in checks["checks"] if each["ok"]}
    assert {"trtllm-build", "TensorRT-LLM's LLM"} <= passed


async def test_shared_h100_ensemble_answers_with_only_its_llm_backend_swapped(tmp_path):
    config = load_config(CONFIGS / "shared-h100.yaml")
    llms = config.llms_in("shared")
    engine = BuiltEngine("1.2.1", 1, 8192, 8192, paged_context=True, draft_tokens=0)
    files = repository_files(config, "shared", Built("v", llms, dict.fromkeys(llms, engine)))
    write_repository(files, repository := tmp_path / "repository")
    plain = {
        name: llm.model_copy(update={"engine": EngineSettings()}) for name, llm in llms.items()
    }
    built_in = repository_files(config, "shared", Built("v", plain, {}))

    (repository / "classifier/1/weights").symlink_to(fetch_encoder(config.classifier))
    for path in config_paths(repository):
        if (model := read_config(path)).backend == "tensorrtllm":
            model.backend = "python"
            model.parameters.clear()
            text_format.Parse(built_in[f"{model.name}/config.pbtxt"], other := type(model)())
            model.parameters.MergeFrom(other.parameters)
            path.write_text(text_format.MessageToString(model))
            (version := path.with_name("1")).mkdir()
            (version / "model.py").write_text(built_in[f"{model.name}/1/model.py"])
            for name in ("weights", "text"):
                (version / name).symlink_to(fetch_llm(Checkpoint(source=llms[model.name].source)))

    async with run_triton(repository, {"OMP_NUM_THREADS": "1"}) as server:
        await server.ready()
        prompts = ["You have an issues.", "What is the capital of France?"]
        grammar, chat = await Client(server.address.grpc).stream(
            *(text_request("ensemble", each) for each in prompts)
        )
    assert (grammar.text, grammar.outputs["routed_model"]) == ("You have an issue.", b"small")
    assert ("Paris" in chat.text, chat.outputs["routed_model"]) == (True, b"large")


async def test_router_refuses_what_its_llm_would_ignore():
    """The LLM here is a Python model with the parameters of a lookahead engine."""
    config = load_config(None).model_copy(update={"embedders": {}, "rerankers": {}})
    files = repository_files(config, "local")
    files = {path: each for path, each in files.items() if path.startswith("router/")}
    for name in config.models:
        lookahead = {"gpt_model_path": "engine", "decoding_mode": "lookahead"}
        model = text_format.Parse(repository_of("raising")["raising/config.pbtxt"], ModelConfig())
        model.name = name
        for key, value in lookahead.items():
            model.parameters[key].string_value = value
        files[f"{name}/config.pbtxt"] = text_format.MessageToString(model)
        files[f"{name}/1/model.py"] = repository_of("raising")["raising/1/model.py"]
    async with run_triton(files, {}) as server:
        await server.ready()
        inputs = [text.INPUTS["text_input"].of(b"Hi"), text.INPUTS["temperature"].of(0.7)]
        (answer,) = await Client(server.address.grpc).stream(
            tensor_request("router", *inputs, INTENT.of(b"chat"))
        )
    assert "would not honour temperature" in answer.error
