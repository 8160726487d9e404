"""One worker process. It ends when its hub does, however that ends."""

import asyncio
import os
import signal
import socket
import sys
from collections import Counter
from typing import NoReturn

import uvloop

from headrace.scheduler.access.quotas import Quotas
from headrace.scheduler.app.gateway import run_servers, spare_the_collector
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
from headrace.scheduler.frontends.service import Service, Setup
from headrace.scheduler.pipeline.catalog import Codecs
from headrace.scheduler.telemetry.logs import log_to_stderr


class _Worker:
    def __init__(self, link: Link, fleet: Fleet) -> None:
        self._link = link
        self._fleet = fleet
        self._known: dict[str, ReplicaState] = {}
        self._told: Counter[Place] = Counter()
        self._changing = asyncio.Lock()
        self._stopping = asyncio.Event()
        self._has_fleet = asyncio.Event()

    async def run(self, service: Service) -> None:
        async with asyncio.TaskGroup() as tasks:
            chores = [
                tasks.create_task(self._listen(service, tasks)),
                tasks.create_task(self._report()),
            ]
            await self._has_fleet.wait()
            async with run_servers(service, lambda: self._link.send("reload"), 0) as servers:
                spare_the_collector()
                self._link.send("ready")
                await self._stopping.wait()
                await servers.drain()
            for chore in chores:
                chore.cancel()

    async def _listen(self, service: Service, tasks: asyncio.TaskGroup) -> NoReturn:
        while (message := await self._link.receive()) is not None:
            if isinstance(message, News):
                self._absorb(message)
                if message.replicas is not None:
                    tasks.create_task(self._follow(message.replicas))
            elif isinstance(message, Configure):
                setup = await asyncio.to_thread(_setup, message)
                self._fleet.directory.configured = setup.config.pooled.keys()
                service.configure(setup)
                self._fleet.rebuild()
            elif message == "collect":
                self._link.send(Collected(list(service.metrics.collect())))
            elif message == "drain":
                self._stopping.set()
        os._exit(1)

    def _absorb(self, news: News) -> None:
        fleet = self._fleet
        fleet.set_siblings(news.requests, news.prefill_tokens)
        for name, report in news.reports.items():
            if replica := fleet.replicas.get(name):
                replica.absorb(report)
        if news.placed is not None:
            self._tell()
            fleet.placed, self._told = news.placed, news.placed.copy()
        if news.expected != fleet.expected:
            fleet.expected = news.expected
            fleet.rebuild()

    async def _follow(self, states: list[ReplicaState]) -> None:
        fleet = self._fleet
        for state in states:  # at once, however long the rest takes
            if (
                replica := fleet.replicas.get(state.spec.name)
            ) and replica.spec.address == state.spec.address:
                known = self._known.get(state.spec.name, state)
                replica.spec, replica.draining = state.spec, state.draining
                if state.problem and not known.problem:
                    replica.mark_down(state.problem)
                if state.generation != known.generation:
                    replica.look_again()
        self._known = {state.spec.name: state for state in states}
        fleet.rebuild()
        async with self._changing:
            wanted = {name: state.spec for name, state in self._known.items()}
            await fleet.add(*(spec for name, spec in wanted.items() if not fleet.has(spec)))
            self._has_fleet.set()
        await asyncio.gather(
            *(fleet.remove(name) for name in fleet.replicas.keys() - self._known.keys())
        )

    async def _report(self) -> NoReturn:
        while True:
            await asyncio.sleep(TICK_S)
            self._tell()

    def _tell(self) -> None:
        loads = {
            (name, model): load
            for name, replica in self._fleet.replicas.items()
            for model, load in replica.load.models.items()
            if load.requests or load.health.ejected
        }
        requests = Counter({place: load.requests for place, load in loads.items()})
        ejected = {place for place, load in loads.items() if load.health.ejected}
        replicas = self._fleet.replicas.items()
        prefill = +Counter({name: each.load.prefill_tokens for name, each in replicas})
        self._link.send(Load(requests, prefill, self._fleet.placed - self._told, ejected))
        self._told = self._fleet.placed.copy()


def _setup(message: Configure) -> Setup:
    return Setup(message.config, Codecs.load(*message.text_sources), message.keys)


async def _main(link_descriptor: int, quotas_descriptor: int) -> None:
    link = await Link.open(socket.socket(fileno=link_descriptor))
    setup = _setup(await link.receive())
    log_to_stderr(setup.config.gateway.log_format)
    async with Fleet(setup.config, leads=False) as fleet:
        await _Worker(link, fleet).run(Service(setup, fleet, Quotas(quotas_descriptor)))


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the hub acts on these
        signal.signal(number, signal.SIG_IGN)
    uvloop.run(_main(*map(int, sys.argv[1:])))
