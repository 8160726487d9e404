"""TensorRT-LLM's launches, under real Open MPI and Triton, with stand-ins for NVIDIA's code."""

import asyncio
import json
import os
import shutil
import time
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from headrace.builders.quality.served import generate
from headrace.builders.repository.files import Built, repository_files, write_repository
from headrace.builders.tensorrt.engine import BuiltEngine
from headrace.builders.tensorrt.tokenizer_info import write_tokenizer_info
from headrace.control.local import launch
from headrace.control.local.processes import is_alive, leader
from headrace.control.local.server import run_triton
from headrace.core.config.schema import Config
from headrace.core.contracts import tokens
from headrace.core.errors import SetupError
from headrace.core.requests import TokenRequest
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.client import TritonClient
from support.programs import program
from support.stand_ins import FOLDER, mark_as_fp8
from support.tiny_models import write_tiny_llm
from support.waiting import until

pytestmark = pytest.mark.timeout(60)

LLM_API = {"runtime": "tensorrt-llm-api", "max_batch_tokens": 256}
COMPILED = {"runtime": "tensorrt-llm"}
TWO_RANKS = {"tensor_parallel": 2}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """With an MLP in 16 bits, which loads across GPUs only if every rank turns a fusion off."""
    return mark_as_fp8(write_tiny_llm(tmp_path_factory.mktemp("tiny")), "config.json", "*.0.*")


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    launch.prepare_folder(folder := tmp_path_factory.mktemp("image"))
    shutil.copytree(FOLDER / "backends", folder / "backends", dirs_exist_ok=True)
    yield folder / "backends"
    shutil.rmtree(folder)


@pytest.fixture
def serve(tmp_path, weights, backends, monkeypatch):
    """Starts a repository of these engines, as it starts in NVIDIA's image."""
    program("mpirun")
    environment = {"LD_LIBRARY_PATH": launch.triton_environment()["LD_LIBRARY_PATH"]}
    wheel = launch._in_wheel("bin/tritonserver")
    (image := tmp_path / "tritonserver").write_text(
        f'#!/bin/sh\nexec "{wheel}" --backend-directory="{backends}" "$@"\n'
    )
    image.chmod(0o755)
    monkeypatch.setattr(launch, "IMAGE_TRITON", image)

    @asynccontextmanager
    async def serve(*engines, **variables):
        repository = write(tmp_path / "repository", weights, engines)
        async with run_triton(repository, environment | variables) as server:
            yield server

    return serve


def write(repository, weights, engines):
    models = {
        f"llm{index}": {"source": str(weights), "context_tokens": 200, "engine": engine}
        for index, engine in enumerate(engines)
    }
    config = Config.model_validate({"models": models})
    llms = config.llms_in("local")
    compiled = {
        name: BuiltEngine("1.2.1", llm.engine.ranks, 200, 64, paged_context=True, draft_tokens=0)
        for name, llm in llms.items()
        if llm.engine.runtime == "tensorrt-llm"
    }
    files = repository_files(config, "local", Built("v", llms, compiled))
    for name in llms.keys() - compiled.keys():  # a stub ignores PYTHONPATH
        script = f"{name}/1/model.py"
        files[script] = f"import sys; sys.path.append({str(FOLDER)!r})\n{files[script]}"
    for name, engine in compiled.items():
        build = {"max_seq_len": 200, "max_num_tokens": 64, "max_draft_len": 0}
        settings = {
            "version": engine.version,
            "pretrained_config": {"mapping": {"world_size": engine.ranks}},
            "build_config": build | {"plugin_config": {"use_paged_context_fmha": True}},
        }
        files[f"{name}/1/engine/config.json"] = json.dumps(settings)
        files |= {f"{name}/1/engine/rank{rank}.engine": "" for rank in range(engine.ranks)}
    write_repository(files, repository)
    for name in compiled:
        write_tokenizer_info(weights, repository / name / "1/engine")
    for name in llms.keys() - compiled.keys():
        (repository / name / "1/weights").symlink_to(weights)
    return repository


def processes_of(server):
    return [server._process, *server._process.children(recursive=True)]


def assert_none_is_pinned(processes):
    assert {frozenset(each.cpu_affinity()) for each in processes} == {
        frozenset(os.sched_getaffinity(0))
    }


@pytest.mark.parametrize(
    "engines",
    [[LLM_API | TWO_RANKS], [COMPILED | TWO_RANKS]],
    ids=["llm-api", "leader"],
)
async def test_open_answer_outlasts_a_stop_and_nothing_is_left(serve, engines):
    # Open MPI kills its ranks a second after it is told to stop. This answer takes twice that.
    async with serve(*engines, STAND_IN_STEP_S="0.1") as server:
        await server.ready()
        assert_none_is_pinned(processes := processes_of(server))
        mapped = {each.path for process in processes for each in process.memory_maps()}
        first_rank = leader(server._process)
        client = TritonClient(server.address.grpc)
        asked = tokens.write_request(TokenRequest([20], max_tokens=24, stream=True))
        message = wire.new_request("llm0", asked).SerializeToString()
        answer, stopping = [], None
        async for response in client.responses(message, time.monotonic() + 60):
            answer += tokens.read_tokens(wire.read_outputs(response))
            stopping = stopping or asyncio.create_task(server.finish_requests())
        await client.close()
        await stopping
        assert answer == list(range(21, 45))
        assert not is_alive(first_rank)
        log = server.log.read_text()
        assert "successfully unloaded 'llm0'" in log, log
        assert "is not healthy" not in log, log
    assert not [each for each in processes if each.is_running()]
    assert not [each for each in mapped if each.startswith("/dev/shm/") and Path(each).exists()]


@pytest.mark.parametrize(
    ("engines", "worker"),
    [([COMPILED, COMPILED], "trtllmExecutorWorker"), ([LLM_API], "mpi4py.futures.server")],
    ids=["orchestrator", "llm-api"],
)
async def test_spawned_worker_is_not_pinned_and_its_death_is_noticed(serve, engines, worker):
    async with serve(*engines, STAND_IN_SPAWNS="1") as server:
        await server.ready()
        assert_none_is_pinned(processes := processes_of(server))
        assert await generate(server.address.grpc, "llm0", [TokenRequest([20], 2)]) == [[21, 22]]
        victim = next(each for each in processes if worker in " ".join(each.cmdline()))
        # Stopped, the launcher cannot end the job, so only our own watch can notice.
        victim.parent().suspend()
        victim.kill()
        assert await server.died() == "a model's process died"
    await until(lambda: not any(each.is_running() for each in processes))


async def test_stub_that_cannot_run_under_mpirun_fails_the_start(serve, tmp_path):
    (tmp_path / "bashrc").write_text("echo no such library >&2; exit 127")
    async with serve(LLM_API | TWO_RANKS, BASH_ENV=str(tmp_path / "bashrc")) as server:
        with pytest.raises(SetupError, match=r"did not start: .*no such library"):
            await server.ready()
