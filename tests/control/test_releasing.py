"""A release through the real command and two workers: a pool is added, promoted and retired."""

import asyncio
import json
import re
import signal

import pytest

from headrace.control.local.plan import plan_slots
from headrace.control.local.versions import check_same_text
from headrace.core.config.schema import Config
from headrace.core.errors import SetupError
from headrace.scheduler.pipeline.codecs import Codecs
from support.client import Client, fetch, text_request
from support.models import give_another_tokenizer, write_sentencepiece_model
from support.served import headrace
from support.tiny_models import write_tiny_llm
from support.waiting import until

ONE = {"replicas": 1}


async def test_local_pool_with_another_tokenizer_comes_and_the_old_goes_with_no_failure(
    serve, tmp_path
):
    write_tiny_llm(tmp_path / "v1")
    give_another_tokenizer(write_tiny_llm(tmp_path / "v2"))
    whole = (weights := tmp_path / "v2/model.safetensors").read_bytes()
    path, answers = tmp_path / "config.yaml", []

    def config(source, **pools):
        return {
            "models": {"chat": {"source": source, "pools": pools}},
            "intents": {"ask": {"model": "chat"}},
        }

    async def reload(changed):
        path.write_text(json.dumps(changed))
        start = len(served.log)
        served.process.send_signal(signal.SIGHUP)
        verdict = "the config is reloaded|the old config stays in force: (.*)"
        return (await until(lambda: re.search(verdict, served.log[start:]), 90))[1]

    async def use():
        while True:
            client = Client(served.grpc)  # a connection of its own, which any worker may get
            request = text_request("ask", "one dog", max_tokens=4, stream=True)
            answers.extend(await client.stream(request))
            await client.channel.close()
            await asyncio.sleep(0.05)

    async def next_pools():
        start = len(answers)
        await until(lambda: len(answers) > start + 8)
        return {each.parameters.get("pool") for each in answers[start + 1 :]}

    async def is_promoted():
        found = [(await fetch(served.http, "/status"))[1]["shares"]["chat"] for _ in range(12)]
        return found == [{"v2": 1}] * 12

    served = await serve("--workers=2", config=config("v1", v1=ONE))
    user = asyncio.create_task(use())
    weights.write_bytes(b"")
    assert "replica v2-0" in await reload(config("v1", v1=ONE, v2=ONE | {"source": "v2"}))
    weights.write_bytes(whole)
    assert await reload(config("v1", v1=ONE, v2=ONE | {"source": "v2"})) is None
    assert await next_pools() == {"v1"}

    for command in (
        ["start", "chat", "--to=v2", "--stages=shadow,100"],
        ["promote", "chat", "--force"],
    ):
        done = await asyncio.to_thread(headrace, "rollout", *command, "-c", path)
        assert done.returncode == 0, done.stderr
    await until(is_promoted)
    assert await next_pools() == {"v2"}

    assert await reload(config("v2", v2=ONE)) is None
    await until(lambda: "pool v1 is retired" in served.log)
    assert await next_pools() == {"v2"}
    user.cancel()
    assert {
        (each.error, each.parameters.get("build"), each.outputs.get("num_input_tokens"))
        for each in answers
    } == {("", "v1", 9), ("", "v2", 14)}
    assert len(served.processes("tritonserver")) == 1
    assert served.log.count("starting Triton") == 3
    assert "Traceback" not in served.log


def test_reload_may_not_change_the_tokenizer_of_a_running_pool(tmp_path):
    config = Config.model_validate(
        {"models": {"chat": {"source": str(write_sentencepiece_model(tmp_path))}}}
    )
    running = Codecs.load(config)
    give_another_tokenizer(tmp_path)
    with pytest.raises(SetupError, match="another tokenizer than the running pool local"):
        check_same_text(config, config, "local", running, Codecs.load(config))


def test_pool_that_is_added_gets_the_free_gpus_and_its_share_of_the_cores():
    pools = {"v1": ONE, "v2": ONE | {"source": "b"}}
    config = Config.model_validate({"models": {"chat": {"source": "a", "pools": pools}}})
    (slot,) = plan_slots(config, ["B"], cores=8, running=["v1"])
    assert (slot.name, slot.gpus, slot.gpu_share, slot.threads) == ("v2-0", ("B",), 0.9, 4)
