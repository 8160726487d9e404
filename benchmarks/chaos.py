"""Requests through the real gateway, while one of four stand-in replicas after another goes wrong.

    python benchmarks/chaos.py [--requests 100000]

A stand-in's next token depends on how many came before it, so a token that is repeated or lost
in a resume changes the text. One request in four streams.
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
from contextlib import aclosing
from pathlib import Path
from typing import Any

import aiohttp
import uvloop
from processes import free_port, memory_mb, running
from prometheus_client.parser import text_string_to_metric_families
from timed_fleet import MODEL, token_at

from headrace.core.config.schema import Checkpoint
from headrace.core.contracts.text import INPUTS
from headrace.core.errors import RequestError
from headrace.core.hub import fetch_text_files
from headrace.core.text.tokenizer import Tokenizer
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.client import TritonClient

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAULTS = ("kill", "freeze", "slow", "restart")
AT_ONCE = 64
ANSWER_TOKENS = 6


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
        # A slow one is frozen for nine tenths of the time, in short spells.
        for _ in range(1 if fault == "freeze" else int(10 * period_s)):
            self.process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(period_s if fault == "freeze" else 0.09)
            self.process.send_signal(signal.SIGCONT)
            await asyncio.sleep(0.01)


async def run(
    count: int, period_s: float, stand_ins: list[StandIn], ports: list[int], pid: int
) -> dict[str, Any]:
    tokenizer = Tokenizer(fetch_text_files(Checkpoint(source=TOKENIZER)))
    client, numbers = TritonClient(f"127.0.0.1:{ports[0]}"), iter(range(count))
    failed, faults, wrong, memory = Counter[str](), Counter[str](), 0, {}

    async def send() -> None:
        nonlocal wrong
        for number in numbers:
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
                memory[number + 1] = round(memory_mb(pid), 1)

    async def make_trouble() -> None:
        for turn in itertools.count():
            await asyncio.sleep(period_s)
            faults[fault := FAULTS[turn % 4]] += 1
            await stand_ins[(turn + turn // 4) % 4].suffer(fault, period_s)

    started_s, trouble = time.monotonic(), asyncio.create_task(make_trouble())
    await asyncio.gather(*(send() for _ in range(AT_ONCE)))
    trouble.cancel()
    async with (
        aiohttp.ClientSession() as session,
        session.get(f"http://127.0.0.1:{ports[1]}/metrics") as page,
    ):
        samples = [
            each
            for family in text_string_to_metric_families(await page.text())
            for each in family.samples
        ]
    return {
        "requests": count,
        "seconds": round(time.monotonic() - started_s),
        "faults": faults,
        "failed": failed,
        "wrong_text": wrong,
        "retries": sum(each.value for each in samples if each.name == "headrace_retries_total"),
        "left_in_flight": sum(each.value for each in samples if each.name.endswith("in_flight")),
        "memory_mb_after": memory,
    }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--period-s", type=float, default=3)
    parser.add_argument("--json", action="store_true", help="on one line")
    arguments = parser.parse_args()
    stand_ins, ports = [StandIn() for _ in range(4)], [free_port(), free_port()]
    pool = {"triton": ["127.0.0.1:{},metrics={}".format(*each.ports) for each in stand_ins]}
    config = {
        "models": {MODEL: {"source": TOKENIZER, "pools": {"all": pool}}},
        "gateway": {
            "grpc_port": ports[0],
            "metrics_port": ports[1],
            "http_port": 0,
            "stall_timeout_s": 2,
        },
    }
    for each in stand_ins:
        each.start()
    try:
        await asyncio.gather(*(each.listening() for each in stand_ins))
        with tempfile.NamedTemporaryFile("w") as file:
            print(json.dumps(config), file=file, flush=True)
            with running(
                [sys.executable, "-m", "headrace.control", "serve", "-c", file.name], ports[0]
            ) as gateway:
                found = await run(
                    arguments.requests, arguments.period_s, stand_ins, ports, gateway.pid
                )
    finally:
        for each in stand_ins:
            each.process.kill()
    print(json.dumps(found, indent=None if arguments.json else 2))


if __name__ == "__main__":
    uvloop.run(main())
