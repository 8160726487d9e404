"""This machine's pools, as a config has them and as a reload changes them."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from headrace.builders.machine import visible_gpus
from headrace.control.local.contents import Contents
from headrace.control.local.plan import Machine, plan_slots
from headrace.control.local.pool import SupervisedPool
from headrace.control.local.versions import starting_version
from headrace.core.config.schema import Config
from headrace.core.errors import SetupError
from headrace.core.tasks import Tasks
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.fleet.specs import ReplicaSpec
from headrace.scheduler.pipeline.codecs import Codecs

logger = logging.getLogger(__name__)


class Supervisor:
    """It has no pool until it is `changing` to a config. `stop` leaves nothing behind."""

    def __init__(self, fleet: Fleet) -> None:
        self.pools: dict[str, SupervisedPool] = {}
        """With those that are starting, or are being drained."""
        self._fleet = fleet
        self._machine = Machine(
            visible_gpus(),
            len(os.sched_getaffinity(0)),
            lambda: [slot for pool in self.pools.values() for slot in pool.slots],
        )
        self._closings: dict[str, asyncio.Task[None]] = {}
        self._tasks = Tasks()

    async def stop(self) -> None:
        await self._tasks.stop()
        await asyncio.gather(*(pool.stop() for pool in self.pools.values()))

    @asynccontextmanager
    async def changing(self, config: Config, codecs: Codecs) -> AsyncIterator[list[ReplicaSpec]]:
        """Start what a config adds or changes, and give all the replicas as it is to find them.

        The block puts the config in force. After it, what the config drops is drained. If anything
        fails before that, what was started is stopped, and no request has reached it.
        """
        wanted = config.local_pools.keys()
        for name in wanted & self._closings.keys():  # whose replicas have the same names
            await asyncio.wait([self._closings.pop(name)])
        kept = [self.pools[name] for name in wanted if name in self.pools]
        added = [name for name in wanted if name not in self.pools]
        try:
            if added:
                await self._open(config, codecs, added)
            # Those whose requests must wait for the change come last, and so wait least.
            in_order = [self.pools[name] for name in added]
            in_order += sorted(kept, key=lambda pool: not pool.has_room)
            async with AsyncExitStack() as changes:
                ready = [
                    await changes.enter_async_context(pool.changing(config, codecs))
                    for pool in in_order
                ]
                yield [spec for specs in ready for spec in specs()]
        except Exception:
            await asyncio.gather(*map(self._close, self.pools.keys() & added))
            raise
        for name in added:
            self.pools[name].follow()
        for name in self.pools.keys() - wanted - self._closings.keys():
            self._closings[name] = self._tasks.start("a pool's drain", self._retire(name))

    async def _open(self, config: Config, codecs: Codecs, names: list[str]) -> None:
        machine = self._machine
        if machine.gpus and not machine.spare_gpus():
            raise SetupError(
                f"no GPU is free for the pool {min(names)}; restart, and the GPUs are shared anew"
            )
        running = config.local_pools.keys() - set(names)
        planned = plan_slots(config, machine.spare_gpus(), machine.cores, running=running)
        for name in names:
            contents = await asyncio.to_thread(_starting_contents, config, name)
            slots = [slot for slot in planned if slot.pool == name]
            self.pools[name] = SupervisedPool(contents, codecs, slots, machine, self._fleet)
        openings = [asyncio.create_task(self.pools[name].open()) for name in names]
        try:
            await asyncio.gather(*openings)
        finally:
            for opening in openings:
                opening.cancel()

    async def _retire(self, name: str) -> None:
        await self._close(name)
        logger.info("pool %s is retired", name)

    async def _close(self, name: str) -> None:
        await self.pools[name].close()
        del self.pools[name]


def _starting_contents(config: Config, pool: str) -> Contents:
    return Contents.read(config, pool, starting_version(config, pool))
