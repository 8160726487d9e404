"""Keeping this machine's replicas running."""

import asyncio
import logging
import os
import time
from contextlib import aclosing

from headrace.builders.repository import repository_files
from headrace.control.local.plan import ReplicaPlan, plan_replicas, visible_gpus
from headrace.control.local.server import TritonServer, run_triton
from headrace.core.config.schema import Config
from headrace.core.contracts.encoders import write_texts
from headrace.core.errors import HeadraceError, RequestError, SetupError
from headrace.core.names import CLASSIFIER
from headrace.core.requests import TokenRequest
from headrace.scheduler import wire
from headrace.scheduler.fleet import Fleet
from headrace.scheduler.replica import Membership, ReplicaSpec
from headrace.scheduler.upstreams.triton import TritonUpstream

logger = logging.getLogger(__name__)

_WARM_UP_TIMEOUT_S = 300
_MAX_BACKOFF_S = 30.0
_STABLE_AFTER_S = 60.0


class Supervisor:
    """A replica that fails at its first start is an error. After that it is restarted."""

    def __init__(self, config: Config, fleet: Fleet) -> None:
        self._config = config
        self._fleet = fleet
        self._plans = plan_replicas(config, visible_gpus(), len(os.sched_getaffinity(0)))
        self._started = {plan.name: asyncio.Event() for plan in self._plans}

    async def run(self) -> None:
        """Run until cancelled, and then leave nothing behind."""
        logger.info("starting Triton: %s", ", ".join(self._started))
        async with asyncio.TaskGroup() as keepers:
            for plan in self._plans:
                keepers.create_task(self._keep(plan))

    async def started(self) -> None:
        for event in self._started.values():
            await event.wait()

    async def _keep(self, plan: ReplicaPlan) -> None:
        backoff_s = 0.0
        while True:
            began_s = time.monotonic()
            try:
                reason = await self._live_once(plan)
            except HeadraceError as error:
                if not self._started[plan.name].is_set():
                    raise SetupError(f"replica {plan.name}: {error}") from None
                reason = str(error)
            if time.monotonic() - began_s > _STABLE_AFTER_S:
                backoff_s = 0.0
            logger.warning("restarting replica %s: %s", plan.name, reason)
            await self._fleet.replicas[plan.name].stop(f"restarting: {reason}")
            await asyncio.sleep(backoff_s)
            backoff_s = min(max(1.0, 2 * backoff_s), _MAX_BACKOFF_S)

    async def _live_once(self, plan: ReplicaPlan) -> str:
        files = repository_files(self._config, plan.models)
        async with run_triton(files, plan.environment) as server:
            await server.ready()
            await self._warm_up(server, plan)
            memberships = {model: Membership(plan.pool, model) for model in plan.models}
            await self._fleet.add(ReplicaSpec(plan.name, server.address, memberships))
            self._started[plan.name].set()
            try:
                return await server.died()
            finally:  # before the server goes, or the gateway would report a failure
                await self._fleet.replicas[plan.name].stop("it is stopping")

    async def _warm_up(self, server: TritonServer, plan: ReplicaPlan) -> None:
        """A real request to each model, before any client's."""
        upstream = TritonUpstream(server.address.grpc)
        deadline_s = time.monotonic() + _WARM_UP_TIMEOUT_S
        try:
            for model in [*plan.models, CLASSIFIER] if self._config.examples else plan.models:
                if model in self._config.models:
                    tokens = upstream.generate(model, TokenRequest([0], max_tokens=1), deadline_s)
                    async with aclosing(tokens):
                        await anext(tokens)
                else:
                    request = wire.new_request(model, [write_texts(["warm-up"])])
                    await upstream.infer(request.SerializeToString(), deadline_s)
        except RequestError as error:
            raise SetupError(f"a model failed its first request: {error}") from None
        finally:
            await upstream.close()
