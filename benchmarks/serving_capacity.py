"""The most requests/s that `headrace serve` gives from one GPU, with P99 under a second.

    python benchmarks/serving_capacity.py --source meta-llama/Llama-3.2-1B-Instruct

Requests go over gRPC to a gateway with workers, a key and an objective, and on to the built-in
engine in FP8 inside Triton. Each has 50 tokens in and exactly 50 out, and shares no prefix. Several
`headrace load` processes send them, since one could not keep up. A rate holds if 99% of its
requests end within the second; a refusal or an error counts as late.

`engine_capacity.py --write-model FOLDER` makes a model of that shape with no network.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import sleep
from typing import Any

import yaml
from processes import free_port, listens

HEADRACE = [sys.executable, "-m", "headrace.control"]
OBJECTIVE_MS = 1000
ON_TIME = 0.99


@contextmanager
def serving(folder: Path, options: argparse.Namespace) -> Iterator[int]:
    """Gives the gRPC port, and puts a key in the environment."""
    keys, config = folder / "keys.json", folder / "config.yaml"
    create = [*HEADRACE, "key", "create", "load", "--keys-file", keys]
    os.environ["HEADRACE_API_KEY"] = subprocess.check_output(create, text=True).strip()
    ports = {f"{name}_port": free_port() for name in ("http", "grpc", "metrics")}
    model = {
        "source": options.source,
        "context_tokens": 1024,
        "slo": {"total_ms": OBJECTIVE_MS},
        "engine": {"dtype": "float8", "max_batch_size": options.batch},
    }
    gateway = ports | {"workers": options.workers, "keys_file": str(keys)}
    config.write_text(yaml.dump({"version": 1, "gateway": gateway, "models": {"llm": model}}))
    with subprocess.Popen([*HEADRACE, "serve", "-c", config]) as server:
        try:
            while not listens(ports["grpc_port"]):
                if server.poll() is not None:
                    raise SystemExit(f"headrace serve ended with status {server.returncode}")
                sleep(0.5)
            yield ports["grpc_port"]
        finally:
            server.terminate()


def trial(port: int, rate: float, streams: bool, options: argparse.Namespace) -> dict[str, Any]:
    each_rate = rate / options.generators
    command = [
        *(*HEADRACE, "load", "--address", f"127.0.0.1:{port}", "-m", "llm", "--json"),
        *("--workload", "grammar", "--total-ms", OBJECTIVE_MS, "--timeout-s", 10),
        *("--rate", each_rate, "--requests", max(2, round(each_rate * options.trial_s))),
        "--stream" if streams else "--no-stream",
    ]
    loads = [
        subprocess.Popen([*map(str, command), f"--seed={seed}"], stdout=subprocess.PIPE)
        for seed in range(options.generators)
    ]
    runs = [json.loads(each.communicate()[0]) for each in loads]

    def worst(name: str, percentile: str) -> float:
        return max(run[name][percentile] if run[name] else float("inf") for run in runs)

    found = {
        "rps": rate,
        "on_time": sum(run["within_objectives"] for run in runs) / len(runs),
        "answered": sum(run["availability"] for run in runs) / len(runs),
        "p50_ms": worst("total_ms", "p50"),
        "p99_ms": worst("total_ms", "p99"),
        "first_token_p99_ms": worst("first_token_ms", "p99"),
        "generator_cpu": max(run["generator"]["cpu_share"] for run in runs),
    }
    shown = ", ".join(f"{name} {value:.4g}" for name, value in found.items())
    print(f"{'streamed' if streams else 'whole'}: {shown}", flush=True)
    return found


def capacity(port: int, streams: bool, options: argparse.Namespace) -> list[dict[str, Any]]:
    """Raises the rate by half until one fails, and then halves the gap."""
    held, failed, rate, trials = 0.0, None, options.start_rate, []
    for _ in range(options.trials):
        trials.append(found := trial(port, rate, streams, options))
        if found["on_time"] >= ON_TIME:
            held = rate
        else:
            failed = rate
        rate = 1.5 * held if failed is None else (held + failed) / 2
    return trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", required=True, help="the model: a Hub id or a folder")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--generators", type=int, default=8)
    parser.add_argument("--batch", type=int, default=2048)
    parser.add_argument("--start-rate", type=float, default=1200)
    parser.add_argument("--trials", type=int, default=4)
    parser.add_argument("--trial-s", type=float, default=12)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    with TemporaryDirectory() as folder, serving(Path(folder), options) as port:
        results = {
            "whole": capacity(port, False, options),
            "streamed": capacity(port, True, options),
        }
    for name, trials in results.items():
        best = max((each["rps"] for each in trials if each["on_time"] >= ON_TIME), default=0)
        print(f"{name}: {best:.0f} requests/s")
    if options.json:
        options.json.write_text(json.dumps({"argv": sys.argv, "results": results}))


if __name__ == "__main__":
    main()
