"""A local pool, as the autoscaler sees it from the control thread."""

import asyncio
from collections.abc import Mapping

from headrace.control.local.pool import SupervisedPool
from headrace.control.scaling.autoscaler import Size


class LocalPool:
    def __init__(self, pool: SupervisedPool) -> None:
        self._pool = pool
        self._loop = asyncio.get_running_loop()

    async def size(self) -> Size:
        return Size(self._pool.asked, startup_s=self._pool.startup_s)

    async def scale(self, replicas: int, loads: Mapping[str, int]) -> None:
        """The supervisor's own fleet knows the loads better."""
        self._loop.call_soon_threadsafe(setattr, self._pool, "asked", replicas)
