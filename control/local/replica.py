"""One local replica, kept running."""

import asyncio
import logging
import time
from contextlib import nullcontext
from pathlib import Path

from headrace.builders.repository.files import REPOSITORY, repository_files
from headrace.builders.store import in_use
from headrace.control.local.plan import Slot
from headrace.control.local.probe import warm_up
from headrace.control.local.server import run_triton
from headrace.core.config.schema import Config
from headrace.core.errors import SetupError
from headrace.core.names import flat_name
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.fleet.specs import Membership, ReplicaSpec

logger = logging.getLogger(__name__)

_MAX_BACKOFF_S = 30.0
_STABLE_AFTER_S = 60.0


class LocalReplica:
    """One that fails at its first start is an error. After that it is restarted."""

    def __init__(self, config: Config, fleet: Fleet, slot: Slot, version: Path | None) -> None:
        self.slot = slot
        self.version = version
        self.name = f"{slot.name}@{version.name}" if version else slot.name
        self._config = config
        self._fleet = fleet
        self._started: asyncio.Future[None] = asyncio.Future()
        self._keeper = asyncio.create_task(self._keep())

    async def started(self) -> None:
        await asyncio.shield(self._started)

    async def retire(self) -> None:
        """Stop once its requests have ended."""
        await self._fleet.remove(self.name)
        await self.stop()

    async def stop(self) -> None:
        if not self._keeper.cancelling():  # a second cancel would cut its clean-up short
            self._keeper.cancel()
        await asyncio.wait([self._keeper])

    async def _keep(self) -> None:
        backoff_s = 0.0
        while True:
            began_s = time.monotonic()
            try:
                with in_use(self.version) if self.version else nullcontext():
                    reason = await self._live_once()
            except Exception as error:
                reason = str(error)
                if not self._started.done():
                    self._started.set_exception(SetupError(f"replica {self.name}: {reason}"))
                    return
            if time.monotonic() - began_s > _STABLE_AFTER_S:
                backoff_s = 0.0
            logger.warning("restarting replica %s: %s", self.name, reason)
            await asyncio.sleep(backoff_s)
            backoff_s = min(max(1.0, 2 * backoff_s), _MAX_BACKOFF_S)

    async def _live_once(self) -> str:
        config, pool = self._config, self.slot.pool
        repository = self.version / REPOSITORY if self.version else repository_files(config, pool)
        held = (config.llms_in(pool).keys() | config.encoders_in(pool)) & config.pooled.keys()
        async with run_triton(repository, self.slot.environment) as server:
            await server.ready()
            await warm_up(server.address.grpc, config, pool)
            memberships = {model: Membership(pool, flat_name(model)) for model in held}
            await self._fleet.add(ReplicaSpec(self.name, server.address, memberships))
            member = self._fleet.replicas[self.name]
            if not self._started.done():
                self._started.set_result(None)
            try:
                return await server.died()
            finally:  # the gateway is told first, so that it reports no failure
                await member.stop("it is restarting")
