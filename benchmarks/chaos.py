"""Requests through two real gateways, while replicas go wrong and gateways are restarted.

    python benchmarks/chaos.py [--requests 1000000]

A stand-in's next token depends on how many came before it, so a token that is repeated or lost
in a resume changes the text. One request in four streams. Each gateway has a key.

After each fault of a replica, the first gateway is reloaded, with the model in a pool of another
name. It has two workers, and lives on so that its memory and its counts can be checked. The second
is restarted. As behind a load balancer, it is sent requests while it says that it is ready.
"""

import argparse
import asyncio
import itertools
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

import aiohttp
import uvloop
from processes import free_port
from prometheus_client.parser import text_string_to_metric_families
from timed_fleet import MODEL, token_at

from headrace.core.config.models import Checkpoint
from headrace.core.contracts.text import INPUTS
from headrace.core.errors import RequestError
from headrace.core.hub import fetch_text_files
from headrace.core.text.tokenizer import Tokenizer
from headrace.scheduler.access.keys import Key, KeyFile, digest, new_secret
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.client import TritonClient

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAULTS = ("kill", "freeze", "slow", "restart", "fail", "garbage", "trickle")
CONNECTIONS = 8
AT_ONCE = 64
MEMORY = "process_resident_memory_bytes"
ANSWER_TOKENS = 6
PATIENCE = {"stall_timeout_s": 2, "drain_delay_s": 0.5}


class StandIn:
    def __init__(self) -> None:
        self.ports = free_port(), free_port()

    def start(self) -> None:
        script = Path(__file__).with_name("timed_fleet.py")
        options = ["--replicas=1", "--slowdown=1", "--ports", *map(str, self.ports)]
        self.process = subprocess.Popen([sys.executable, script, *options], stdout=subprocess.PIPE)

    async def listening(self) -> None:
        assert self.process.stdout
        await asyncio.to_thread(self.process.stdout.readline)

    async def suffer(self, fault: str, period_s: float) -> None:
        if fault in ("kill", "restart"):
            self.process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
            await asyncio.to_thread(self.process.wait)
            await asyncio.sleep(period_s if fault == "kill" else 0)
            self.start()
            await self.listening()
            return
        if fault in ("fail", "garbage", "trickle"):
            await self._behave(fault)
            await asyncio.sleep(period_s)
            await self._behave("well")
            return
        # A slow one is frozen for nine tenths of the time, in short spells.
        for _ in range(1 if fault == "freeze" else int(10 * period_s)):
            self.process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(period_s if fault == "freeze" else 0.09)
            self.process.send_signal(signal.SIGCONT)
            await asyncio.sleep(0.01)

    async def _behave(self, name: str) -> None:
        async with aiohttp.request("POST", f"http://127.0.0.1:{self.ports[1]}/behave/{name}"):
            pass


class Gateway:
    def __init__(self, folder: Path, stand_ins: list[StandIn], workers: int) -> None:
        folder.mkdir()
        self.is_ready, self._workers = False, workers
        self.grpc, self.http, self.metrics = free_port(), free_port(), free_port()
        self.key, self.reloads, self.restarts = new_secret(), 0, 0
        self._path = folder / "chaos.yaml"
        self._replicas = ["127.0.0.1:{},metrics={}".format(*each.ports) for each in stand_ins]
        key = Key(sha256=digest(self.key), tenant="chaos", admin=True)
        KeyFile(keys={"chaos": key}).write(folder / "keys.json")
        self._write_config()

    async def start(self) -> None:
        """Its metrics are served once its workers are ready."""
        command = [sys.executable, "-m", "headrace.control", "serve", "-c", self._path]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL)  # noqa: ASYNC220
        while True:
            with suppress(aiohttp.ClientError):
                await self.totals()
                return
            await asyncio.sleep(0.1)

    async def restart(self) -> None:
        self.process.terminate()
        await asyncio.to_thread(self.process.wait)
        await self.start()
        self.restarts += 1

    async def follow_readiness(self) -> None:
        while True:
            try:
                async with aiohttp.request(
                    "GET", f"http://127.0.0.1:{self.http}/v2/health/ready"
                ) as reply:
                    self.is_ready = reply.ok
            except aiohttp.ClientError:
                self.is_ready = False
            await asyncio.sleep(0.1)

    async def reload(self) -> None:
        self.reloads += 1
        self._write_config()
        url, headers = (
            f"http://127.0.0.1:{self.http}/admin/reload",
            {"Authorization": f"Bearer {self.key}"},
        )
        async with aiohttp.request("POST", url, headers=headers, raise_for_status=True):
            pass

    async def totals(self) -> Counter[str]:
        async with aiohttp.request("GET", f"http://127.0.0.1:{self.metrics}/metrics") as page:
            families = text_string_to_metric_families(await page.text())
        found = Counter[str]()
        for sample in (each for family in families for each in family.samples):
            found[sample.name] += sample.value
        return found

    def _write_config(self) -> None:
        pools = {f"pool-{self.reloads % 2}": {"triton": self._replicas}}
        ports = {"grpc_port": self.grpc, "http_port": self.http, "metrics_port": self.metrics}
        config = {
            "models": {MODEL: {"source": TOKENIZER, "pools": pools}},
            "gateway": ports | {"workers": self._workers, "keys_file": "keys.json"} | PATIENCE,
            "control": {"state": "state"},
        }
        self._path.write_text(json.dumps(config))


async def run(
    count: int, period_s: float, stand_ins: list[StandIn], gateway: Gateway, restarted: Gateway
) -> dict[str, Any]:
    tokenizer = Tokenizer(fetch_text_files(Checkpoint(source=TOKENIZER)))
    clients = [
        [TritonClient(f"127.0.0.1:{each.grpc}", key=each.key) for each in (gateway, restarted)]
        for _ in range(CONNECTIONS)
    ]
    failed, faults, wrong, memory = Counter[str](), Counter[str](), 0, {}
    # A short run goes on until it has met every fault.
    numbers = itertools.takewhile(
        lambda n: n < count or len(faults) < len(FAULTS), itertools.count()
    )
    sent = [0, 0]

    async def send(pair: list[TritonClient]) -> None:
        nonlocal wrong
        for number in numbers:
            client = pair[which := int(number % 3 == 0 and restarted.is_ready)]
            sent[which] += 1
            words = 1 + number % 40
            values = {
                "text_input": b" the" * words,
                "max_tokens": ANSWER_TOKENS,
                "stream": number % 4 == 0,
            }
            request = wire.new_request(MODEL, [INPUTS[name].of(x) for name, x in values.items()])
            try:
                async with aclosing(
                    client.responses(request.SerializeToString(), time.monotonic() + 60)
                ) as responses:
                    text = b"".join(
                        [
                            wire.read_outputs(each)["text_output"].values[0]
                            async for each in responses
                        ]
                    )
                wrong += text.decode() != tokenizer.decode(
                    [token_at(words + at) for at in range(ANSWER_TOKENS)]
                )
            except RequestError as error:
                failed[str(error)] += 1
            if number + 1 in (count // 10, count):
                memory[number + 1] = round((await gateway.totals())[MEMORY] / 1e6)

    async def make_trouble() -> None:
        for turn in itertools.count():
            await asyncio.sleep(period_s)
            fault = FAULTS[turn % len(FAULTS)]
            await stand_ins[turn % len(stand_ins)].suffer(fault, period_s)
            await gateway.reload()
            faults[fault] += 1

    async def keep_restarting() -> None:
        while True:
            await asyncio.sleep(3 * period_s)
            await restarted.restart()

    started_s = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        chores = (restarted.follow_readiness(), keep_restarting(), make_trouble())
        running = [tasks.create_task(each) for each in chores]
        await asyncio.gather(*(send(clients[each % CONNECTIONS]) for each in range(AT_ONCE)))
        for task in running:
            task.cancel()
    await asyncio.sleep(0.2)  # for the workers to tell the hub
    totals = await gateway.totals()
    return {
        "requests": sum(sent),
        "sent_to_the_first": sent[0],
        "counted_by_the_first": totals["headrace_requests_total"],
        "seconds": round(time.monotonic() - started_s),
        "faults": faults,
        "reloads": gateway.reloads,
        "gateway_restarts": restarted.restarts,
        "failed": failed,
        "wrong_text": wrong,
        "retries": totals["headrace_retries_total"],
        "left_in_flight": totals["headrace_in_flight"] + totals["headrace_replica_in_flight"],
        "workers_memory_mb_after": memory,
    }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--period-s", type=float, default=3)
    parser.add_argument("--json", action="store_true", help="on one line")
    arguments = parser.parse_args()
    stand_ins = [StandIn() for _ in range(4)]
    for each in stand_ins:
        each.start()
    try:
        await asyncio.gather(*(each.listening() for each in stand_ins))
        with tempfile.TemporaryDirectory() as folder:
            gateways = [Gateway(Path(folder, f"{n}"), stand_ins, workers=n) for n in (2, 1)]
            try:
                await asyncio.gather(*(each.start() for each in gateways))
                found = await run(arguments.requests, arguments.period_s, stand_ins, *gateways)
            finally:
                for gateway in gateways:
                    gateway.process.kill()
    finally:
        for each in stand_ins:
            each.process.kill()
    print(json.dumps(found, indent=None if arguments.json else 2))


if __name__ == "__main__":
    uvloop.run(main())
