"""`headrace repository launch`"""

import asyncio
import shlex
import signal
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from headrace.builders.repository.check import find_problems
from headrace.builders.repository.reading import read_topology
from headrace.builders.store import MANIFEST, in_use
from headrace.control.commands.repository import find_repository
from headrace.control.local.launch import Listen, triton_command
from headrace.control.local.requirements import check_local_serving
from headrace.core.errors import SetupError


def launch(
    folder: Path | None, config_path: Path | None, pool: str | None, *, dry_run: bool, **listen: Any
) -> None:
    repository = find_repository(folder, config_path, pool)
    if problems := find_problems(repository, contents=False):
        raise SetupError("\n".join([f"{repository} would not serve:", *problems]))
    where = Listen(**listen)
    if dry_run:
        print(shlex.join(triton_command(where, read_topology(repository), "headrace_")))
        return
    check_local_serving()
    with in_use(repository.parent) if (repository.parent / MANIFEST).exists() else nullcontext():
        asyncio.run(_run(repository, where))


async def _run(repository: Path, listen: Listen) -> None:
    """End with an error if Triton or any model's process does, so that the container restarts."""
    from headrace.control.local.server import run_triton

    async with run_triton(repository, {}, listen) as server:

        async def serve() -> str:
            await server.ready()
            return await server.died()

        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        serving, stopping = asyncio.create_task(serve()), asyncio.create_task(stop.wait())
        await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not stop.is_set():
            raise SetupError(serving.result())
        serving.cancel()
        await server.finish_requests()
