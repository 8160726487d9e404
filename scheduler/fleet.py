"""All the replicas, and the placing of requests on them."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from random import Random
from typing import Self

import aiohttp

from headrace.core.addresses import ReplicaAddress
from headrace.core.config.schema import Config
from headrace.core.errors import Code, RequestError
from headrace.scheduler.directory import Directory
from headrace.scheduler.policy.choosing import POLICIES, Policy
from headrace.scheduler.policy.load import Lease
from headrace.scheduler.replica import HostedModel, Membership, Replica, ReplicaSpec
from headrace.scheduler.upstreams.triton import Unreachable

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
        self._policies: dict[str, Policy] = defaultdict(POLICIES[config.gateway.policy])
        self._source = Random()
        self._expected: Counter[str] = Counter()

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
        self._expected.update(names := list(models))
        try:
            yield
        finally:
            self._expected.subtract(names)

    async def await_expected(self, name: str, deadline_s: float) -> None:
        while self._expected[name] and not self.directory.hosts[name]:
            if time.monotonic() > deadline_s:
                raise RequestError(Code.DEADLINE_EXCEEDED, f"{name} was still being replaced")
            await asyncio.sleep(_POLL_S)

    def hosts(self, name: str, version: str = "") -> Sequence[HostedModel]:
        """Where a known model can be served right now. Never empty."""
        hosts = self.directory.hosts.get(name)
        if not hosts:
            raise RequestError(Code.UNAVAILABLE, f"no replica that holds {name} is up")
        if version and not (hosts := [host for host in hosts if version in host.versions]):
            raise RequestError(Code.NOT_FOUND, f"no replica holds that version of {name}")
        return hosts

    def choose(self, name: str, prompt_tokens: int, version: str = "") -> HostedModel:
        """Take the lease with no `await` in between, or a burst will all choose alike."""
        hosts = self.hosts(name, version)
        loads = [host.load for host in hosts]
        now_s = time.monotonic()
        return hosts[self._policies[name].choose(loads, prompt_tokens, now_s, self._source)]

    @contextmanager
    def lease(self, host: HostedModel, prompt_tokens: int) -> Iterator[Lease]:
        self.placed[host.replica.spec.name, host.name] += 1
        with Lease(host.load, prompt_tokens) as lease:
            try:
                yield lease
            except Unreachable as error:
                host.replica.mark_down(str(error))
                raise

    def _rebuild(self) -> None:
        known = set(self.directory.conflicts)
        self.directory.rebuild(self.replicas.values())
        for conflict in self.directory.conflicts:
            if conflict not in known:
                logger.warning("%s", conflict)
