"""All the replicas."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self

import aiohttp

from headrace.core.addresses import ReplicaAddress
from headrace.core.config.schema import Config
from headrace.core.errors import Code, RequestError
from headrace.scheduler.fleet.directory import Directory
from headrace.scheduler.fleet.replica import HostedModel, Membership, Replica, ReplicaSpec, Watch

logger = logging.getLogger(__name__)

_POLL_S = 0.05
_SETTLE_S = 0.25  # in which other workers hear that a replica is draining, and say what they hold
# However large the fleet, watching it takes no more calls than this.
_SCRAPES_PER_S = 125
_INDEX_READS_PER_S = 60


def configured_replicas(config: Config) -> list[ReplicaSpec]:
    """The running servers that the config's `triton` and `openai` pools name."""
    specs: dict[str, ReplicaSpec] = {}
    for model, settings in config.pooled.items():
        for pool_name, pool in settings.pools.items():
            if server := pool.openai:
                name, server = (
                    f"{model}/{pool_name}",
                    server.model_copy(update={"model": server.model or model}),
                )
                specs[name] = ReplicaSpec(
                    name, server, {model: Membership(pool_name, server.model or model)}, pool.tls
                )
            for address in map(ReplicaAddress.parse, pool.triton):
                known = specs[address.grpc].memberships if address.grpc in specs else {}
                memberships = {**known, model: Membership(pool_name, pool.model_name or model)}
                specs[address.grpc] = ReplicaSpec(address.grpc, address, memberships, pool.tls)
    return list(specs.values())


class Fleet:
    """Use as an async context manager."""

    def __init__(self, config: Config, *, leads: bool = True) -> None:
        self.replicas: dict[str, Replica] = {}
        self.directory = Directory(config.pooled.keys())
        self.placed: Counter[tuple[str, str]] = Counter()
        """How many requests each (replica, model) has been sent."""
        self.expected: Counter[str] = Counter()
        self.on_change: Callable[[], None] = lambda: None
        self._scrape_interval_s = config.gateway.scrape_interval_s
        self._leads = leads
        self._retiring: dict[Replica, asyncio.Task[None]] = {}

    async def __aenter__(self) -> Self:
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._watch = Watch(session, self.rebuild, self._leads, self._scrape_interval_s)
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._retiring.values():
            task.cancel()
        replicas = {*self.replicas.values(), *self._retiring}
        await asyncio.gather(*(each.stop("the gateway stopped") for each in replicas))
        await self._watch.session.close()

    def has(self, spec: ReplicaSpec) -> bool:
        known = self.replicas.get(spec.name)
        return bool(
            known
            and (known.spec.address, known.spec.tls) == (spec.address, spec.tls)
            and known not in self._retiring
        )

    async def add(self, *specs: ReplicaSpec) -> None:
        """Watch these replicas, up or not. Each takes the place of any other of its name."""
        added = {spec.name: Replica(spec, self._watch) for spec in specs}
        try:
            await asyncio.gather(*(replica.start() for replica in added.values()))
        finally:
            for name in added.keys() & self.replicas.keys():
                self._retire(self.replicas[name])
            # Together, so that where configs disagree the majority wins, not the quickest.
            self.replicas |= added
            self.rebuild()

    async def remove(self, name: str) -> None:
        """Send a replica nothing more, and forget it once its requests have ended."""
        if replica := self.replicas.get(name):
            await asyncio.shield(self._retire(replica))

    def start_removing(self, name: str) -> None:
        self._retire(self.replicas[name])

    @contextmanager
    def expecting(self, models: Iterable[str]) -> Iterator[None]:
        """While these models' replicas are being replaced, requests wait instead of failing."""
        self.expected.update(names := list(models))
        try:
            yield
        finally:
            self.expected.subtract(names)
            self.rebuild()

    def hosts(self, name: str, version: str = "") -> Sequence[HostedModel]:
        """Where a known model can be served right now. Never empty."""
        hosts = self.directory.hosts.get(name)
        if not hosts:
            raise RequestError(Code.UNAVAILABLE, f"no replica that holds {name} is up")
        if version and not (hosts := [host for host in hosts if version in host.versions]):
            raise RequestError(Code.NOT_FOUND, f"no replica holds that version of {name}")
        return hosts

    def set_siblings(
        self,
        requests: Mapping[tuple[str, str], int],
        prefill_tokens: Mapping[str, int],
        ejected: Collection[tuple[str, str]] | None = None,
    ) -> None:
        """What this gateway's other processes have open, by replica and model."""
        for name, replica in self.replicas.items():
            replica.load.siblings = 0
            replica.load.sibling_prefill_tokens = prefill_tokens.get(name, 0)
            for model, load in replica.load.models.items():
                load.siblings = requests.get((name, model), 0)
                load.peak_requests = max(load.peak_requests, load.requests + load.siblings)
                replica.load.siblings += load.siblings
                if ejected is not None:
                    load.health.ejected = (name, model) in ejected

    def rebuild(self) -> None:
        count = len(self.replicas)
        self._watch.scrape_period_s = max(self._scrape_interval_s, count / _SCRAPES_PER_S)
        self._watch.index_period_s = max(1.0, count / _INDEX_READS_PER_S)
        known = set(self.directory.conflicts)
        self.directory.rebuild(self.replicas.values())
        self.on_change()
        for conflict in self.directory.conflicts:
            if conflict not in known and self._leads:
                logger.warning("%s", conflict)

    def _retire(self, replica: Replica) -> asyncio.Task[None]:
        if replica not in self._retiring:
            replica.draining = True
            self._retiring[replica] = asyncio.create_task(self._drain(replica))
            self.rebuild()
        return self._retiring[replica]

    async def _drain(self, replica: Replica) -> None:
        name = replica.spec.name
        await asyncio.sleep(_SETTLE_S)
        awaits_workers = self._leads and self.replicas.get(name) is replica
        while replica.load.total if awaits_workers else replica.load.requests:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        await replica.stop("it was removed")
        del self._retiring[replica]
        if self.replicas.get(name) is replica:
            del self.replicas[name]
            self.placed = Counter({key: n for key, n in self.placed.items() if key[0] != name})
        self.rebuild()
