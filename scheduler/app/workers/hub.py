"""The process that starts the workers, replaces them, and keeps them informed."""

import asyncio
import logging
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import count

from prometheus_client.core import Metric

from headrace.core.addresses import host_port
from headrace.core.errors import SetupError
from headrace.scheduler.access.quotas import Quotas
from headrace.scheduler.app.gateway import Endpoints, Gateway, listen
from headrace.scheduler.app.workers.link import (
    TICK_S,
    Collected,
    Configure,
    Link,
    Load,
    News,
    Place,
    ReplicaState,
)
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.frontends.http_apps import metrics_app, serving
from headrace.scheduler.frontends.service import Setup
from headrace.scheduler.policy.load import Scrape

logger = logging.getLogger(__name__)

_COLLECT_TIMEOUT_S = 2.0
_RESTART_PAUSE_S = 0.5
_MAX_UNSENT_BYTES = 64 << 20
_TICKS_BETWEEN_TOTALS = 10


@dataclass(slots=True, eq=False)
class _Worker:
    process: subprocess.Popen[bytes]
    link: Link
    load: Load = field(default_factory=Load)
    families: list[Metric] = field(default_factory=list)
    collected: asyncio.Event = field(default_factory=asyncio.Event)
    replicas: list[ReplicaState] | None = None


@asynccontextmanager
async def run_workers(
    setup: Setup, fleet: Fleet, reload: Callable[[], None]
) -> AsyncIterator[Gateway]:
    settings = setup.config.gateway
    async with AsyncExitStack() as running:
        running.callback((quotas := Quotas.create()).close)
        listener = running.enter_context(listen(settings, "metrics"))
        with listen(settings, "http") as http, listen(settings, "grpc") as rpc:
            ports = {"http_port": http.getsockname()[1], "grpc_port": rpc.getsockname()[1]}
        addresses = (
            host_port(settings.host, port) for port in (*ports.values(), listener.getsockname()[1])
        )
        hub = _Hub(setup, fleet, quotas, ports, Endpoints(*addresses), reload)
        running.push_async_callback(hub.stop)
        await hub.start(settings.workers)
        await running.enter_async_context(
            serving(metrics_app(fleet, hub.collect), listener, settings.idle_timeout_s)
        )
        yield hub


class _Hub:
    def __init__(
        self,
        setup: Setup,
        fleet: Fleet,
        quotas: Quotas,
        ports: dict[str, int],
        endpoints: Endpoints,
        reload: Callable[[], None],
    ) -> None:
        self.endpoints = endpoints
        self._setup = setup
        self._fleet = fleet
        self._quotas = quotas
        self._ports = ports
        self._reload = reload
        self._workers: list[_Worker] = []
        self._keepers: list[asyncio.Task[None]] = []
        self._informing = asyncio.create_task(self._inform())
        self._reports: dict[str, Scrape | None] = {}
        self._of_the_dead: list[Metric] = []
        self._draining = False

    async def start(self, workers: int) -> None:
        firsts = [asyncio.get_running_loop().create_future() for _ in range(workers)]
        self._keepers = [asyncio.create_task(self._keep(each)) for each in firsts]
        if not all(await asyncio.gather(*firsts)):
            raise SetupError("a worker failed to start; its error is above")

    async def configure(self, setup: Setup) -> None:
        self._setup = setup
        for worker in self._workers:
            worker.link.send(self._configuration())

    async def drain(self) -> None:
        self._draining = True
        for worker in self._workers:
            worker.link.send("drain")
        await asyncio.wait(self._keepers)

    async def stop(self) -> None:
        for task in (tasks := [self._informing, *self._keepers]):
            task.cancel()
        await asyncio.wait(tasks)

    async def collect(self) -> list[Metric]:
        """A worker that is slow to answer is counted as it last was."""
        workers = list(self._workers)
        for worker in workers:
            worker.collected.clear()
            worker.link.send("collect")
        with suppress(TimeoutError):
            async with asyncio.timeout(_COLLECT_TIMEOUT_S):
                for worker in workers:
                    await worker.collected.wait()
        return _summed([*self._of_the_dead, *(each for w in self._workers for each in w.families)])

    async def _keep(self, first: asyncio.Future[bool]) -> None:
        while not self._draining:
            self._workers.append(worker := await self._spawn())
            try:
                while (message := await worker.link.receive()) is not None:
                    if message == "ready" and not first.done():
                        first.set_result(True)
                    self._hear(worker, message)
            finally:
                self._bury(worker)
            if not first.done():
                first.set_result(False)
                return
            if not self._draining:
                logger.warning("worker %d has died, and is being replaced", worker.process.pid)
                await asyncio.sleep(_RESTART_PAUSE_S)

    async def _spawn(self) -> _Worker:
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = [theirs.fileno(), self._quotas.descriptor]
            command = [
                sys.executable,
                "-P",
                "-m",
                "headrace.scheduler.app.workers.worker",
                *map(str, descriptors),
            ]
            # Not the loop's own subprocesses: uvloop forks, which gRPC's threads do not survive.
            process = subprocess.Popen(command, pass_fds=descriptors)  # noqa: ASYNC220
        link = await Link.open(ours)
        link.send(self._configuration())
        return _Worker(process, link)

    def _hear(self, worker: _Worker, message: object) -> None:
        if isinstance(message, Load):
            worker.load = message
            self._fleet.placed.update(message.newly_placed)
        elif isinstance(message, Collected):
            worker.families = message.families
            worker.collected.set()
        elif message == "reload":
            self._reload()

    def _bury(self, worker: _Worker) -> None:
        """Its leases go with it. What it had counted stays, or counters would run backwards."""
        self._workers.remove(worker)
        worker.link.close()
        worker.process.kill()
        worker.process.wait()
        worker.collected.set()
        counted = [each for each in worker.families if each.type != "gauge"]
        self._of_the_dead = _summed([*self._of_the_dead, *counted])

    def _configuration(self) -> Configure:
        config = self._setup.config
        config = config.model_copy(
            update={"gateway": config.gateway.model_copy(update=self._ports)}
        )
        return Configure(config, self._setup.keys, self._setup.codecs.sources)

    async def _inform(self) -> None:
        for tick in count():
            await asyncio.sleep(TICK_S)
            replicas = self._fleet.replicas
            total = sum((worker.load.requests for worker in self._workers), Counter[Place]())
            ejected = set[Place]().union(*(worker.load.ejected for worker in self._workers))
            prefill = sum((each.load.prefill_tokens for each in self._workers), Counter[str]())
            self._fleet.set_siblings(total, prefill, ejected)
            fresh = {
                n: each.report
                for n, each in replicas.items()
                if each.report is not self._reports.get(n)
            }
            self._reports = {name: each.report for name, each in replicas.items()}
            states = [
                ReplicaState(each.spec, each.problem, each.draining, each.generation)
                for each in replicas.values()
            ]
            placed = None if tick % _TICKS_BETWEEN_TOTALS else self._fleet.placed
            for worker in self._workers:
                others = total - worker.load.requests, prefill - worker.load.prefill_tokens
                changed = states if states != worker.replicas else None
                worker.link.send(News(*others, fresh, changed, self._fleet.expected, placed))
                worker.replicas = states
                if worker.link.unsent_bytes > _MAX_UNSENT_BYTES:  # it has hung
                    worker.process.kill()


def _summed(families: Iterable[Metric]) -> list[Metric]:
    merged: dict[str, Metric] = {}
    totals: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
    for family in families:
        if family.name not in ("process_start_time_seconds", "process_max_fds"):
            merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                if not sample.name.endswith("_created"):
                    key = (family.name, sample.name, tuple(sample.labels.items()))
                    totals[key] = totals.get(key, 0.0) + sample.value
    for (family_name, name, labels), value in totals.items():
        merged[family_name].add_sample(name, dict(labels), value)
    return list(merged.values())
