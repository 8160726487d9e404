"""An owner for background tasks, so that none fails in silence or outlives its purpose."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Self

logger = logging.getLogger(__name__)

_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 10.0


class Tasks:
    """Owns the tasks that it starts. As an async context manager, it ends them with the block."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def start(self, name: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` once. If it fails, the log says so under `name`."""
        task = asyncio.create_task(work, name=name)
        self._running.add(task)
        task.add_done_callback(self._forget)
        return task

    def keep(self, name: str, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """Run `work` until it returns, and start it again whenever it fails."""
        return self.start(name, _restarting(name, work))

    def every(
        self, period_s: float, name: str, work: Callable[[], Awaitable[object] | None]
    ) -> asyncio.Task[None]:
        async def repeat() -> None:
            while True:
                await asyncio.sleep(period_s)
                if (pending := work()) is not None:
                    await pending

        return self.keep(name, repeat)

    async def stop(self) -> None:
        for task in (running := list(self._running)):
            task.cancel()
        if running:
            await asyncio.wait(running)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("%s failed", task.get_name(), exc_info=error)


async def _restarting(name: str, work: Callable[[], Awaitable[None]]) -> None:
    loop, pause_s = asyncio.get_running_loop(), _FIRST_PAUSE_S
    while True:
        began_s = loop.time()
        try:
            return await work()
        except Exception:
            logger.exception("%s failed, and starts again", name)
        if loop.time() - began_s > _LONGEST_PAUSE_S:
            pause_s = _FIRST_PAUSE_S
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
