"""The CPU that each proxy spends on a request, with 50 tokens in and 50 out, 64 at once.

    python benchmarks/proxy_cost.py --peers FOLDER
    python benchmarks/proxy_cost.py --against PYTHON

Run it on a plain install. The first form needs haproxy on the PATH, and `smg` and `vllm-router` in
FOLDER. The second compares with the Headrace that another Python has, both as they are used: with
four replicas, objectives, a key with limits, and the ledger.
The upstream is a stand-in that takes a millisecond a step. Rounds are interleaved.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import grpc
import uvloop
from processes import cpu_s, free_port, running
from relay import SERVICE

from headrace.core.contracts import text, tokens
from headrace.core.requests import TokenRequest
from headrace.scheduler.upstreams.triton import wire

Send = Callable[[], Awaitable[None]]
Comparison = tuple[dict[str, int], dict[str, dict[str, Send]]]
"""Each proxy's process, and by case how to call each. The first of a case is its baseline."""

HERE = Path(__file__).parent
TOKENS, AT_ONCE = 50, 64
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = " the" * TOKENS
HAPROXY = """defaults
  mode http
  timeout connect 5s
  timeout client 60s
  timeout server 60s
listen grpc
  bind 127.0.0.1:{0} proto h2
  server one {1} proto h2
listen http
  bind 127.0.0.1:{2}
  server one {3}
"""


def in_tokens(*, stream: bool) -> bytes:
    asked = TokenRequest([260] * TOKENS, TOKENS, stream=stream)
    return wire.new_request("llm", tokens.write_request(asked)).SerializeToString()


def in_text(model: str, *, stream: bool = False) -> bytes:
    values = {"text_input": PROMPT.encode(), "max_tokens": TOKENS, "stream": stream}
    return wire.new_request(
        model, [text.INPUTS[k].of(v) for k, v in values.items()]
    ).SerializeToString()


def over_grpc(port: int, method: str, request: bytes, key: str = "") -> Send:
    channel = grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    unary, stream = (
        each(f"/{SERVICE}/{method}") for each in (channel.unary_unary, channel.unary_stream)
    )

    headers = [("authorization", f"Bearer {key}")] if key else None

    async def send() -> None:
        if method == "ModelStreamInfer":
            assert len([each async for each in stream(request, metadata=headers)]) == TOKENS
        else:
            await unary(request, metadata=headers)

    return send


def over_http(
    session: aiohttp.ClientSession, port: int, key: str = "", *, stream: bool, model: str = "llm"
) -> Send:
    body = {
        "model": model,
        "messages": [{"role": "user", "content": PROMPT}],
        "max_tokens": TOKENS,
        "stream": stream,
    }

    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    headers = {"Authorization": f"Bearer {key}"} if key else None

    async def send() -> None:
        async with session.post(url, json=body, headers=headers) as reply:
            assert (await reply.read()).count(b" the") == TOKENS

    return send


def start_replicas(stack: ExitStack, count: int) -> list[dict[str, str]]:
    options = [f"--replicas={count}", "--slowdown=0.2", "--echo"]
    fleet = stack.enter_context(running([sys.executable, HERE / "timed_fleet.py", *options]))
    assert fleet.stdout
    return json.loads(fleet.stdout.readline())


def start_proxies(stack: ExitStack, peers: Path) -> dict[str, tuple[int, int]]:
    """Each one's port and process."""
    (replica,) = start_replicas(stack, 1)
    rpc, url = replica["triton"].split(",")[0], f"http://{replica['http']}"
    ports = defaultdict[str, int](free_port)
    serve = [sys.executable, "-m", "headrace.control", "serve", "--metrics-port=0"]

    def router(name: str) -> list[str]:
        listen = ["--host=127.0.0.1", f"--port={ports[name]}", "--prometheus-host=127.0.0.1"]
        return [
            *listen,
            f"--prometheus-port={free_port()}",
            "--worker-urls",
            url,
            "--log-level=error",
        ]

    config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "haproxy.cfg")
    config.write_text(HAPROXY.format(ports["haproxy"], rpc, ports["haproxy http"], replica["http"]))
    commands = {
        "relay": [sys.executable, HERE / "relay.py", str(ports["relay"]), rpc.split(":")[1]],
        "headrace": [
            *serve,
            f"--grpc-port={ports['headrace']}",
            "--http-port=0",
            f"--triton={replica['triton']}",
            f"--tokenizer={TOKENIZER}",
        ],
        "headrace http": [
            *serve,
            "--grpc-port=0",
            f"--http-port={ports['headrace http']}",
            f"--openai={url}/v1",
        ],
        "haproxy": ["haproxy", "-db", "-f", config],
        "smg": [
            peers / "smg",
            "launch",
            *router("smg"),
            "--policy=least_load",
            "--disable-tokenizer-autoload",
            "--history-backend=none",
        ],
        "vllm-router": [
            peers / "vllm-router",
            *router("vllm-router"),
            "--policy=round_robin",
            "--worker-startup-check-interval=1",
        ],
    }
    started = {
        name: (ports[name], stack.enter_context(running(command, ports[name])).pid)
        for name, command in commands.items()
    }
    return started | {"haproxy http": (ports["haproxy http"], started["haproxy"][1])}


def among_peers(stack: ExitStack, peers: Path, session: aiohttp.ClientSession) -> Comparison:
    proxies = start_proxies(stack, peers)

    def rpc(name: str, method: str, request: bytes) -> dict[str, Send]:
        return {name: over_grpc(proxies[name][0], method, request)}

    def http(*, stream: bool) -> dict[str, Send]:
        names = ("smg", "headrace http", "vllm-router", "haproxy http")
        return {name: over_http(session, proxies[name][0], stream=stream) for name in names}

    def alike(method: str, request: bytes) -> dict[str, Send]:
        return (
            rpc("relay", method, request)
            | rpc("headrace", method, request)
            | rpc("haproxy", method, request)
        )

    stream = "ModelStreamInfer"
    return {name: pid for name, (_, pid) in proxies.items()}, {
        "pass-through, unary": alike("ModelInfer", in_text("echo")),
        "pass-through, streamed": alike(stream, in_tokens(stream=True)),
        "text, unary": rpc("relay", "Whole", in_tokens(stream=False))
        | rpc("headrace", "ModelInfer", in_text("llm")),
        "text, streamed": rpc("relay", stream, in_tokens(stream=True))
        | rpc("headrace", stream, in_text("llm", stream=True)),
        "OpenAI, unary": http(stream=False),
        "OpenAI, streamed": http(stream=True),
    }


def among_versions(stack: ExitStack, other: Path, session: aiohttp.ClientSession) -> Comparison:
    replicas = start_replicas(stack, 4)
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    limits = ["--requests-per-minute=100000000", "--tokens-per-minute=10000000000"]
    create = ["-m", "headrace.control", "key", "create", "app", "--keys-file=keys.json", *limits]
    key = subprocess.run(
        [sys.executable, *create], cwd=folder, capture_output=True, text=True, check=True
    ).stdout.strip()
    servers = [{"url": f"http://{each['http']}/v1", "model": "llm"} for each in replicas]
    models = {
        "llm": {"source": TOKENIZER, "pools": {"own": {"triton": [r["triton"] for r in replicas]}}},
        "relayed": {
            "pools": {
                f"p{at}": {"openai": each, "outside": False} for at, each in enumerate(servers)
            }
        },
    }
    pids, cases, stream = {}, defaultdict[str, dict[str, Send]](dict), "ModelStreamInfer"
    for name, python in (("other", other), ("this", sys.executable)):
        rpc, http = free_port(), free_port()
        gateway = {"grpc_port": rpc, "http_port": http, "metrics_port": 0, "keys_file": "keys.json"}
        gateway["slo"] = {"ttft_ms": 2000, "tpot_ms": 100}
        config = {"models": models, "gateway": gateway, "control": {"state": name}}
        (path := folder / f"{name}.yaml").write_text(json.dumps(config))
        command = [python, "-m", "headrace.control", "serve", "-c", path]
        pids[name] = stack.enter_context(running(command, http)).pid
        for case, send in {
            "pass-through, unary": over_grpc(rpc, "ModelInfer", in_text("echo"), key),
            "pass-through, streamed": over_grpc(rpc, stream, in_tokens(stream=True), key),
            "text, unary": over_grpc(rpc, "ModelInfer", in_text("llm"), key),
            "text, streamed": over_grpc(rpc, stream, in_text("llm", stream=True), key),
            "OpenAI, unary": over_http(session, http, key, stream=False, model="relayed"),
            "OpenAI, streamed": over_http(session, http, key, stream=True, model="relayed"),
        }.items():
            cases[case][name] = send
    return pids, cases


async def cost_us(send: Send, pid: int, each: int) -> float:
    async def repeat() -> None:
        for _ in range(each):
            await send()

    before_s = cpu_s(pid)
    await asyncio.gather(*(repeat() for _ in range(AT_ONCE)))
    return (cpu_s(pid) - before_s) / (each * AT_ONCE) * 1e6


async def measure(case: str, senders: dict[str, Send], pids: dict[str, int], rounds: int) -> None:
    costs, streamed = defaultdict(list), case.endswith("streamed")
    for _ in range(1 + rounds):
        for name, send in senders.items():
            costs[name].append(await cost_us(send, pids[name], 2 if streamed else 10))
    medians = {name: statistics.median(each[1:]) for name, each in costs.items()}
    for name, (_warm_up, *timed) in costs.items():
        print(
            f"{case:23} {name:14} {medians[name]:6.0f} µs",
            f"({min(timed):.0f} to {max(timed):.0f})",
            f"{medians[name] / next(iter(medians.values())):5.2f}",
            f"{medians[name] / TOKENS:.0f} µs a token" * streamed,
            flush=True,
        )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=Path(sys.executable).parent)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--against", type=Path, help="a Python that has another Headrace")
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        async with aiohttp.ClientSession() as session:
            if arguments.against:
                pids, cases = among_versions(stack, arguments.against, session)
            else:
                pids, cases = among_peers(stack, arguments.peers, session)
            await asyncio.sleep(3)  # a router listens before it has found its workers
            for case, senders in cases.items():
                if arguments.only in case:
                    await measure(case, senders, pids, arguments.rounds)


if __name__ == "__main__":
    uvloop.run(main())
