"""One local pool: the number of its replicas, and their moves to a new build or config.

Either move begins with one new replica. If that cannot start, nothing has changed. Once it serves,
the rest are replaced one at a time, and until then each serves what it shares with the new one.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from pathlib import Path

from headrace.builders.build.assemble import settings_fingerprint
from headrace.builders.store import Store
from headrace.control.local.contents import Contents
from headrace.control.local.plan import Machine, Slot, most_replicas
from headrace.control.local.replica import LocalReplica
from headrace.control.local.versions import check_can_follow, check_same_text, starting_version
from headrace.core.config.schema import Config
from headrace.core.errors import HeadraceError, SetupError
from headrace.core.tasks import Tasks
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.fleet.specs import ReplicaSpec
from headrace.scheduler.pipeline.codecs import Codecs

logger = logging.getLogger(__name__)

_STORE_PERIOD_S = 1.0
_RETRY_S = 10.0
_NOTHING: frozenset[str] = frozenset()

Specs = Callable[[], list[ReplicaSpec]]
"""Gives the replicas as a new config is to find them, or raises if that could not be served."""


class SupervisedPool:
    """Owns the pool's replicas. One thing at a time changes them: a resize, a build or a reload."""

    def __init__(
        self, contents: Contents, codecs: Codecs, slots: list[Slot], machine: Machine, fleet: Fleet
    ) -> None:
        self.name = contents.pool
        self.asked = contents.config.local_pools[self.name]
        """How many replicas it is to have."""
        self.startup_s = 0.0
        self._contents = contents
        self._codecs = codecs
        self._machine = machine
        self._fleet = fleet
        self._store = Store(contents.config.store)
        self._idle = slots
        self._replicas: list[LocalReplica] = []
        self._leaving: dict[LocalReplica, asyncio.Task[None]] = {}
        self._tried = contents.version
        self._is_moving = False
        self._turn = asyncio.Lock()
        self._tasks = Tasks()

    @property
    def slots(self) -> list[Slot]:
        return [*self._idle, *(each.slot for each in self._replicas)]

    @property
    def has_room(self) -> bool:
        """Whether a replica's successor can start while it still serves."""
        return all(self._room_beside(each.slot) for each in self._staying)

    async def open(self) -> None:
        """Start the replicas, which serve nothing until the pool is `changing` to its config."""
        slots, self._idle = self._idle[: self.asked], self._idle[self.asked :]
        logger.info("starting Triton: %s", ", ".join(slot.name for slot in slots))
        starts = [asyncio.create_task(self._start(x, self._contents, _NOTHING)) for x in slots]
        try:
            await asyncio.gather(*starts)
        finally:
            for start in starts:
                start.cancel()

    def follow(self) -> None:
        self._tasks.keep(f"the watch of the pool {self.name}", self._follow)

    async def close(self) -> None:
        """Let its requests finish."""
        await self._tasks.stop()
        self._idle = []
        await asyncio.gather(*map(self._retire, list(self._replicas)))

    async def stop(self) -> None:
        await self._tasks.stop()
        await asyncio.gather(*(replica.stop() for replica in self._replicas))

    @asynccontextmanager
    async def changing(self, config: Config, codecs: Codecs) -> AsyncIterator[Specs]:
        """Have a replica that holds all that `config` wants. The block puts that in force."""
        async with self._turn, AsyncExitStack() as succession:
            check_same_text(self._contents.config, config, self.name, self._codecs, codecs)
            wanted = await asyncio.to_thread(self._wanted_by, config)
            succession.enter_context(self._reserving(most_replicas(config)[self.name]))
            old = new = None
            if self._staying and not any(x.contents.can_stand_for(wanted) for x in self._staying):
                logger.info("pool %s is moving to the new config", self.name)
                old = min(self._staying, key=lambda each: each.load)
                new = await succession.enter_async_context(self._succeeding(old, wanted))
            shares = {x: x.contents.shared_with(wanted, x.served) for x in self._staying}
            if old and old in shares:
                shares[old] = _NOTHING

            def specs() -> list[ReplicaSpec]:
                if new and not new.is_up:
                    raise SetupError(f"replica {new.name} died before it could serve")
                return [each.spec_under(wanted, served) for each, served in shares.items()]

            yield specs
            for replica, served in shares.items():
                replica.serve(wanted, served)
            if wanted.version != self._contents.version:
                self._tried = wanted.version
            self.asked = self._size_under(config)
            self._contents, self._codecs = wanted, codecs
            self._is_moving = bool(new or self._outdated)
            if not self._is_moving and any(x.routes != wanted.routes for x in self._staying):
                logger.warning(
                    "no GPU is spare, so the router inside the pool %s keeps the old intents until "
                    "its replica starts again; the gateway has the new ones",
                    self.name,
                )

    @property
    def _staying(self) -> list[LocalReplica]:
        return [each for each in self._replicas if each not in self._leaving]

    @property
    def _outdated(self) -> list[LocalReplica]:
        return self._unlike(self._contents)

    def _unlike(self, wanted: Contents) -> list[LocalReplica]:
        """The gateway uses no replica's router, so none is replaced if requests would wait."""
        staying = self._staying
        can_spare_one = len(staying) > 1 or self.has_room
        return [
            each
            for each in staying
            if not each.contents.can_stand_for(wanted)
            or (can_spare_one and each.routes != wanted.routes)
        ]

    def _wanted_by(self, config: Config) -> Contents:
        """With the same settings it keeps its version, and the store's watch sees to any other."""
        before, version = self._contents.config, self._contents.version
        if settings_fingerprint(before, self.name) != settings_fingerprint(config, self.name):
            version = starting_version(config, self.name)
        return Contents.read(config, self.name, version)

    def _size_under(self, config: Config) -> int:
        """A reload that leaves `replicas` as it was does not undo the autoscaler's work."""
        count = config.local_pools[self.name]
        if (
            self.name in config.scaled_pools
            and count == self._contents.config.local_pools[self.name]
        ):
            return min(self.asked, most_replicas(config)[self.name])
        return count

    @contextmanager
    def _reserving(self, count: int) -> Iterator[None]:
        """Have slots for so many replicas. Those that it adds are kept if the block ends well."""
        added: list[Slot] = []
        try:
            while len(self._idle) + len(self._staying) < count:
                if (slot := self._room_beside(self.slots[0])) is None:
                    raise SetupError(
                        f"no GPU is free for {count} replicas of the pool {self.name}; restart, "
                        "and the GPUs are shared anew"
                    )
                index = min(set(range(len(self.slots) + 1)) - {each.index for each in self.slots})
                added.append(replace(slot, index=index))
                self._idle.append(added[-1])
            yield
        except Exception:
            self._idle = [each for each in self._idle if each not in added]
            raise

    async def _follow(self) -> None:
        """A move that fails is left alone until another version is made current, or a reload."""
        complaint = None
        while True:
            await asyncio.sleep(_STORE_PERIOD_S)
            if self._is_moving:  # or each replacement would leave another replica in memory
                await self._drained()
            try:
                async with self._turn:
                    has_grown = await self._resize()
                    await self._move_on()
            except HeadraceError as error:
                self._is_moving = False
                if complaint != (complaint := (self._tried, str(error))):
                    logger.error("pool %s stays as it is: %s", self.name, error)
            else:
                await asyncio.sleep(0 if has_grown else _RETRY_S)

    async def _resize(self) -> bool:
        """False if it could not grow as far as it was asked to."""
        # In a move, the new replicas may be the only ones that hold a name.
        outdated = self._outdated
        running = sorted(self._staying, key=lambda each: (each not in outdated, each.load))
        if (missing := self.asked - len(running)) < 0:
            await asyncio.gather(*map(self._retire, running[:-missing]))
            self._idle += [each.slot for each in running[:-missing]]
        most = most_replicas(self._contents.config)[self.name]
        del self._idle[max(0, most - len(self._staying)) :]  # so that other pools may have the GPUs
        return all(await asyncio.gather(*map(self._grow_into, self._idle[: max(0, missing)])))

    async def _grow_into(self, slot: Slot) -> bool:
        contents = self._contents
        try:
            await self._start(self._machine.refitted(slot, contents.config), contents)
        except HeadraceError as error:
            logger.error("the pool %s cannot grow: %s", self.name, error)
            return False
        self._idle.remove(slot)
        return True

    async def _move_on(self) -> None:
        """Replace one replica, if any is not what the pool should be."""
        if (version := self._store.current(self.name)) and version != self._tried:
            self._tried = version
            wanted = await asyncio.to_thread(self._followed_to, version)
            logger.info("pool %s is moving to version %s", self.name, version.name)
            await self._replace_one(wanted)
            self._contents, self._is_moving = wanted, True
        elif self._is_moving and self._outdated:
            await self._replace_one(self._contents)
        elif self._is_moving and not self._leaving:
            self._is_moving, version = False, self._contents.version
            served = f"version {version.name}" if version else "the new config"
            logger.info("pool %s serves %s", self.name, served)

    def _followed_to(self, version: Path) -> Contents:
        check_can_follow(self._contents.config, self._codecs, self.name, version)
        return Contents.read(self._contents.config, self.name, version)

    async def _replace_one(self, wanted: Contents) -> None:
        if others := self._unlike(wanted):
            old = min(others, key=lambda each: each.load)
            async with self._succeeding(old, wanted) as new:
                new.serve(wanted, wanted.names)

    @asynccontextmanager
    async def _succeeding(self, old: LocalReplica, wanted: Contents) -> AsyncIterator[LocalReplica]:
        """A new replica that serves nothing yet. It takes the old one's place if the block ends
        well. Where no GPU is spare, the old one goes first, and requests wait."""
        if not self._room_beside(old.slot):
            await self._drained()
        if beside := self._room_beside(old.slot):
            async with self._trying(self._machine.refitted(beside, wanted.config), wanted) as new:
                yield new
            self._leaving[old] = self._tasks.start("a replica's drain", self._retire(old))
            return
        slot = self._machine.refitted(old.slot, wanted.config)
        with self._fleet.expecting(old.served):
            await self._retire(old)
            try:
                async with self._trying(slot, wanted) as new:
                    yield new
            except Exception:
                self._idle.append(old.slot)  # where the pool grows again if this fails too
                await self._start(old.slot, old.contents, old.served)
                self._idle.remove(old.slot)
                raise

    @asynccontextmanager
    async def _trying(self, slot: Slot, contents: Contents) -> AsyncIterator[LocalReplica]:
        replica = await self._start(slot, contents, _NOTHING)
        try:
            yield replica
        except Exception:
            await self._retire(replica)
            raise

    def _room_beside(self, slot: Slot) -> Slot | None:
        if not (slot.gpus and slot.llms):
            return slot
        spare = self._machine.spare_gpus()[: len(slot.gpus)]
        return replace(slot, gpus=tuple(spare)) if len(spare) == len(slot.gpus) else None

    async def _start(
        self, slot: Slot, contents: Contents, served: frozenset[str] | None = None
    ) -> LocalReplica:
        served = contents.names if served is None else served
        replica = LocalReplica(self._name_for(slot, contents), self._fleet, slot, contents, served)
        self._replicas.append(replica)
        began_s = time.monotonic()
        try:
            await replica.started()
        except HeadraceError:
            self._replicas.remove(replica)
            raise
        self.startup_s = time.monotonic() - began_s
        return replica

    def _name_for(self, slot: Slot, contents: Contents) -> str:
        """A replica may start beside one that has its slot and its version, or has none too."""
        usual = f"{slot.name}@{contents.version.name}" if contents.version else slot.name
        names = itertools.chain([usual], (f"{usual}+{count}" for count in itertools.count(1)))
        taken = {each.name for each in self._replicas}
        return next(each for each in names if each not in taken)

    async def _retire(self, replica: LocalReplica) -> None:
        await replica.retire()
        self._replicas.remove(replica)
        self._leaving.pop(replica, None)

    async def _drained(self) -> None:
        if self._leaving:
            await asyncio.wait(list(self._leaving.values()))
