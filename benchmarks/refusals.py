"""Whether a real Triton lives through refused requests, sent through the gateway beside others.

    python benchmarks/refusals.py [--refusals 50000]

It needs the [local] extra. One server holds the 135M model, which is sent token ids that are out of
range, and a model that sends its final flag after an error. Each gets that many refused requests.
"""

import argparse
import asyncio
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing
from pathlib import Path

import uvloop
from processes import free_port, running

from headrace.builders.repository.files import repository_files
from headrace.control.local.server import run_triton
from headrace.control.local.versions import download_models
from headrace.core.config.schema import Config
from headrace.core.contracts.tensors import Tensor
from headrace.core.errors import RequestError
from headrace.core.requests import TokenRequest
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.calls import token_request
from headrace.scheduler.upstreams.triton.client import TritonClient

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.models import SMALL
from support.python_models import repository_of

AT_ONCE = 16


def number(x: int) -> bytes:
    return wire.new_request("late_final", [Tensor("x", "INT32", (1, 1), [x])]).SerializeToString()


REFUSED = {
    "ids out of range": token_request("llm", TokenRequest([10**6], 4)),
    "late final": number(-1),
}
ORDINARY = {
    "answers": token_request("llm", TokenRequest([504], 4, stream=True)),
    "numbers": number(1),
}


async def send_all(address: str, refusals: int) -> Counter[str]:
    client, results = TritonClient(address), Counter[str]()

    async def send(name: str, request: bytes) -> None:
        try:
            async with aclosing(client.responses(request, time.monotonic() + 60)) as responses:
                found = [each async for each in responses]
            results[f"{name}: {'OK' if found else 'empty'}"] += 1
        except RequestError as error:
            results[f"{name}: {error.code.name}"] += 1

    async def send_refused(name: str, turns: Iterator[int]) -> None:
        for _ in turns:
            await send(name, REFUSED[name])

    async def send_ordinary(name: str) -> None:
        while not refusing.done():
            await send(name, ORDINARY[name])

    turns = {name: iter(range(refusals)) for name in REFUSED}
    refusing = asyncio.gather(
        *(send_refused(*each) for each in turns.items() for _ in range(AT_ONCE))
    )
    await asyncio.gather(refusing, *(send_ordinary(name) for name in ORDINARY for _ in range(2)))
    await client.close()
    return results


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--refusals", type=int, default=50_000)
    refusals = parser.parse_args().refusals
    config = Config.model_validate({"models": {"llm": {"source": SMALL}}, "store": "unused.build"})
    download_models(config)
    files = dict(repository_files(config, "local")) | repository_of("late_final")
    async with run_triton(files, {"OMP_NUM_THREADS": "1"}) as server:
        await server.ready()
        port, replica = free_port(), f"{server.address.grpc},metrics={server.address.metrics}"
        ports = [f"--grpc-port={port}", "--http-port=0", "--metrics-port=0"]
        serve = [sys.executable, "-m", "headrace.control", "serve", f"--triton={replica}", *ports]
        with running(serve, port):
            death = asyncio.create_task(server.died())
            results = await send_all(f"127.0.0.1:{port}", refusals)
            await asyncio.sleep(2)
            print(
                json.dumps(
                    {"triton": death.result() if death.done() else "alive"} | results, indent=2
                )
            )
            death.cancel()


if __name__ == "__main__":
    uvloop.run(main())
