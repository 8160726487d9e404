"""Where a local replica's start-up time goes, with the model's files already on the disk.

python benchmarks/startup.py
"""

import asyncio
import statistics
import subprocess
import sys
import time
from collections import defaultdict

from headrace.builders.repository.files import repository_files
from headrace.control.local.probe import warm_up
from headrace.control.local.server import run_triton
from headrace.control.local.versions import download_models
from headrace.core.config.schema import Config

CONFIG = Config.model_validate(
    {"store": "build/none", "models": {"llm": {"source": "HuggingFaceTB/SmolLM2-135M-Instruct"}}}
)


def import_s() -> float:
    began_s = time.monotonic()
    subprocess.run([sys.executable, "-c", "import headrace.runtime.engine.engine"], check=True)
    return time.monotonic() - began_s


async def phases() -> dict[str, float]:
    marks = [time.monotonic()]
    async with run_triton(repository_files(CONFIG, "local"), {"HF_HUB_OFFLINE": "1"}) as server:
        marks.append(time.monotonic())
        await server.ready()
        marks.append(time.monotonic())
        await warm_up(server.address.grpc, CONFIG, "local")
        marks.append(time.monotonic())
    names = ("preparing the folder", "Triton, until the model has loaded", "the first request")
    return {name: marks[index + 1] - marks[index] for index, name in enumerate(names)}


if __name__ == "__main__":
    download_models(CONFIG)
    times = defaultdict(list)
    for _ in range(5):
        for name, took_s in (
            asyncio.run(phases()) | {"(importing the engine)": import_s()}
        ).items():
            times[name].append(took_s)
    for name, each in times.items():
        print(f"{name:36} {statistics.median(each):.2f} s")
