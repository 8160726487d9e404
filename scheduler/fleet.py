"""All the replicas."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import aiohttp

from headrace.core.addresses import ReplicaAddress
from headrace.core.config.schema import Config
from headrace.core.errors import Code, RequestError
from headrace.scheduler.directory import Directory
from headrace.scheduler.replica import HostedModel, Membership, Replica, ReplicaSpec

logger = logging.getLogger(__name__)

_POLL_S = 0.05


def configured_replicas(config: Config) -> list[ReplicaSpec]:
    """The running servers that the config's `triton` pools name."""
    specs: dict[str, ReplicaSpec] = {}
    for model, settings in config.pooled.items():
        for pool_name, pool in settings.pools.items():
            for address in map(ReplicaAddress.parse, pool.triton):
                known = specs[address.grpc].memberships if address.grpc in specs else {}
                memberships = {**known, model: Membership(pool_name, pool.model_name or model)}
                specs[address.grpc] = ReplicaSpec(address.grpc, address, memberships)
    return list(specs.values())


class Fleet:
    """Use as an async context manager."""

    def __init__(self, config: Config) -> None:
        self.replicas: dict[str, Replica] = {}
        self.directory = Directory(config.pooled.keys())
        self.placed: Counter[tuple[str, str]] = Counter()
        """How many requests each (replica, model) has been sent."""
        self._scrape_interval_s = config.gateway.scrape_interval_s
        self.expected: Counter[str] = Counter()
        self.on_change: Callable[[], None] = lambda: None

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(each.stop("the gateway stopped") for each in self.replicas.values()))
        await self._session.close()

    async def add(self, *specs: ReplicaSpec) -> None:
        """Watch these replicas, up or not. Each takes the place of any stopped one of its name."""
        added = {spec.name: Replica(spec, self._scrape_interval_s, self._rebuild) for spec in specs}
        try:
            await asyncio.gather(*(replica.start(self._session) for replica in added.values()))
        finally:
            # Together, so that where configs disagree the majority wins, not the quickest.
            self.replicas |= added
            self._rebuild()

    async def remove(self, name: str) -> None:
        """Send a replica nothing more, and forget it once its requests have ended."""
        replica = self.replicas[name]
        replica.draining = True
        self._rebuild()
        while replica.load.requests:  # noqa: ASYNC110  # each has a deadline
            await asyncio.sleep(_POLL_S)
        await replica.stop("it was removed")
        if self.replicas.get(name) is replica:
            del self.replicas[name]
            self.placed = Counter({key: n for key, n in self.placed.items() if key[0] != name})
        self._rebuild()

    @contextmanager
    def expecting(self, models: Iterable[str]) -> Iterator[None]:
        """While these models' replicas are being replaced, requests wait instead of failing."""
        self.expected.update(names := list(models))
        try:
            yield
        finally:
            self.expected.subtract(names)
            self._rebuild()

    def hosts(self, name: str, version: str = "") -> Sequence[HostedModel]:
        """Where a known model can be served right now. Never empty."""
        hosts = self.directory.hosts.get(name)
        if not hosts:
            raise RequestError(Code.UNAVAILABLE, f"no replica that holds {name} is up")
        if version and not (hosts := [host for host in hosts if version in host.versions]):
            raise RequestError(Code.NOT_FOUND, f"no replica holds that version of {name}")
        return hosts

    def _rebuild(self) -> None:
        known = set(self.directory.conflicts)
        self.directory.rebuild(self.replicas.values())
        self.on_change()
        for conflict in self.directory.conflicts:
            if conflict not in known:
                logger.warning("%s", conflict)
