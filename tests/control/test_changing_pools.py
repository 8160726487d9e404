"""Reloads that change what a local pool holds, through the real command and real Triton."""

import asyncio
import json
import re
import shutil
import signal
from collections import defaultdict

from headrace.core.contracts.encoders import write_texts
from support.client import Client, fetch, tensor_request, text_request, token_request
from support.models import ENCODER
from support.tiny_adapters import greedy, write_adapter
from support.tiny_models import write_tiny_llm
from support.waiting import until

PROMPT = list(range(5, 25))


class Traffic:
    """Streams from each of some names without a pause, each time on a connection of its own."""

    def __init__(self, served):
        self.answers = defaultdict(list)
        self._served = served
        self._users = {}

    async def ask(self, name):
        client = Client(self._served.grpc)
        (answer,) = await client.stream(token_request(name, PROMPT, 6))
        await client.channel.close()
        return answer.error or list(answer.outputs["output_ids"])

    def start(self, name):
        async def use():
            while name in self._users:
                self.answers[name].append(await self.ask(name))
                await asyncio.sleep(0.05)

        self._users[name] = asyncio.create_task(use())

    async def stop(self, name):
        """Gives the different answers, in the order in which they came."""
        count = len(self.answers[name])
        await until(lambda: len(self.answers[name]) > count + 1)
        await self._users.pop(name)
        found = self.answers.pop(name)
        return [each for index, each in enumerate(found) if not index or each != found[index - 1]]


def ask_to_reload(served, folder, config):
    (folder / "config.yaml").write_text(json.dumps(config))
    served.process.send_signal(signal.SIGHUP)


async def verdicts(served, count):
    """Of each reload so far, once there are so many. An empty one is a success."""
    pattern = "the config is reloaded|the old config stays in force: (.*)"
    await until(lambda: len(re.findall(pattern, served.log)) >= count, 120)
    return re.findall(pattern, served.log)


async def names(served):
    """As every worker lists them."""
    pages = [(await fetch(served.http, "/v1/models"))[1] for _ in range(8)]
    (found,) = {frozenset(each["id"] for each in page["data"]) for page in pages}
    return found


async def test_adapters_and_models_come_and_go_under_traffic(serve, tmp_path):
    base = write_tiny_llm(tmp_path / "base")
    first, second = (
        greedy(write_adapter(tmp_path / name, base, seed=seed, lora_alpha=64), PROMPT, 6)
        for seed, name in enumerate(["sql", "next"])
    )
    alone = {"models": {"chat": {"source": "base"}}}
    grown = {
        "models": {
            "chat": {"source": "base", "adapters": {"sql": "sql"}},
            "other": {"source": "base"},
        }
    }
    served = await serve("--workers=2", config=alone)
    traffic = Traffic(served)
    plain = await traffic.ask("chat")
    assert plain != first != second
    traffic.start("chat")
    running = served.processes("tritonserver")

    ask_to_reload(served, tmp_path, grown)
    (starting,) = await until(lambda: {*served.processes("tritonserver")} - {*running})
    starting.suspend()
    assert await names(served) == {"chat"}
    starting.resume()
    assert await verdicts(served, 1) == [""]
    assert await names(served) == {"chat", "sql", "other"}
    assert (await traffic.ask("sql"), await traffic.ask("other")) == (first, plain)
    traffic.start("sql")

    # A replica that restarts has the files that it had, whatever has become of their source.
    (tmp_path / "sql/adapter_model.safetensors").write_bytes(b"half")
    await until(lambda: "pool local serves the new config" in served.log)
    answers = await traffic.stop("sql"), await traffic.stop("chat")
    assert answers == ([first], [plain])
    starting.kill()
    await until(lambda: served.log.count("is up, with chat, other") == 2, 60)
    while isinstance(answer := await traffic.ask("sql"), str):  # until each worker knows it
        await asyncio.sleep(0.05)
    assert answer == first
    traffic.start("sql")
    traffic.start("chat")

    # The same name gets other weights. That reload is under way when the next is asked for.
    shutil.copytree(tmp_path / "next", tmp_path / "sql", dirs_exist_ok=True)
    del grown["models"]["other"]
    ask_to_reload(served, tmp_path, grown)
    await until(lambda: served.log.count("is moving to the new config") == 2)
    grown["models"]["chat"]["adapters"]["absent"] = "./absent"
    ask_to_reload(served, tmp_path, grown)
    *_, changed, refused = await verdicts(served, 3)
    assert (changed, "the adapter absent: the model folder" in refused) == ("", True)
    assert await names(served) == {"chat", "sql"}
    answers = await traffic.stop("sql")
    assert (answers[0], answers[-1], {*map(str, answers)}) == (
        first,
        second,
        {str(first), str(second)},
    )

    ask_to_reload(served, tmp_path, alone)
    assert (await verdicts(served, 4))[-1] == ""
    assert await names(served) == {"chat"}
    assert "unknown model 'sql'" in await traffic.ask("sql")
    await until(lambda: len(served.processes("tritonserver")) == 1)
    assert await traffic.stop("chat") == [plain]
    assert "Traceback" not in served.log


async def test_intent_is_learned_by_each_replica_in_turn_though_one_dies(serve, tmp_path, vendor):
    intents = {
        "food": {"model": "far", "examples": ["a recipe for soup", "how to bake bread"]},
        "code": {"model": "far", "examples": ["a python function", "my program crashes"]},
    }
    config = {"models": {"far": {"pools": {"far": vendor.pool}}}, "intents": intents}
    served = await serve(config=config)
    client, failures = Client(served.grpc), []

    async def classified():
        asked = text_request("ensemble", "will it rain tomorrow")
        return {(await client.infer(asked)).parameters["intent"] for _ in range(6)}

    async def embed():
        while True:
            (answer,) = await client.stream(tensor_request("embed", write_texts(["text"])))
            failures.extend(filter(None, [answer.error]))
            await asyncio.sleep(0.02)

    config["embedders"] = {"embed": {"source": ENCODER, "pools": {"local": {"replicas": 2}}}}
    ask_to_reload(served, tmp_path, config)
    assert await verdicts(served, 1) == [""]
    user, old = asyncio.create_task(embed()), served.processes("tritonserver")
    assert await classified() < {"food", "code"}

    intents["weather"] = {"model": "far", "examples": ["is it going to snow", "the forecast"]}
    ask_to_reload(served, tmp_path, config)
    await until(lambda: "is moving to the new config" in served.log)
    old[0].kill()
    assert await verdicts(served, 2) == ["", ""]
    assert await classified() == {"weather"}
    await until(lambda: "pool local serves the new config" in served.log, 90)
    assert len(now := served.processes("tritonserver")) == 2
    assert not {*now} & {*old}
    replicas = (await fetch(served.http, "/status"))[1]["replicas"]
    assert sum("embed" in each["models"] for each in replicas) == 2
    user.cancel()
    await client.channel.close()
    assert not failures
    assert "Traceback" not in served.log
