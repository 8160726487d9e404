"""A local pool, as the autoscaler sees it from the control thread."""

import asyncio
from collections.abc import Mapping

from headrace.control.local.supervisor import Supervisor
from headrace.control.scaling.autoscaler import Size


class LocalPool:
    def __init__(self, supervisor: Supervisor, pool: str) -> None:
        self._supervisor = supervisor
        self._pool = pool
        self._loop = asyncio.get_running_loop()

    async def size(self) -> Size:
        return Size(
            self._supervisor.asked[self._pool], startup_s=self._supervisor.startup_s[self._pool]
        )

    async def scale(self, replicas: int, loads: Mapping[str, int]) -> None:
        """The supervisor's own fleet knows the loads better."""
        self._loop.call_soon_threadsafe(self._supervisor.asked.__setitem__, self._pool, replicas)
