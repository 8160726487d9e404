"""Keeping the fleet in step with Services' EndpointSlices.

Whatever ends a watch, be it an expired resource version or an API server's restart, the cure is
the same: list again. Until that succeeds, the replicas that were last known serve on.
"""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

from lightkube import AsyncClient
from lightkube.resources.discovery_v1 import EndpointSlice

from headrace.core.addresses import ReplicaAddress, host_port
from headrace.core.config.pools import ClientTls
from headrace.core.config.schema import Config
from headrace.core.tasks import Tasks
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.fleet.kubernetes import FAILURES, chart_name, connect, explain
from headrace.scheduler.fleet.specs import Membership, ReplicaSpec

logger = logging.getLogger(__name__)

_RETRY_S = 1.0
_WATCH_S = 60.0  # a connection that has died in silence looks like a quiet one
_USUAL_PORTS = {"grpc": 8001, "metrics": 8002}

Services = dict[tuple[str | None, str], tuple[dict[str, Membership], ClientTls | None]]
"""By namespace and name."""


def configured_services(config: Config) -> Services:
    services: Services = {}
    for model, settings in config.pooled.items():
        for name, pool in settings.pools.items():
            if place := pool.kubernetes:
                key = (place.namespace, place.service or chart_name(f"pool-{name}"))
                memberships, _ = services.setdefault(key, ({}, pool.tls))
                memberships[model] = Membership(name, pool.model_name or model)
    return services


@asynccontextmanager
async def discovering(config: Config, fleet: Fleet) -> AsyncIterator[None]:
    """The block begins once each Service has been listed, or has failed to be."""
    async with connect() as client, Tasks() as tasks:
        watches = [
            ServiceWatch(client, fleet, *key, *each)
            for key, each in configured_services(config).items()
        ]
        for watch in watches:
            tasks.keep("the watch of a Service", watch.run)
        for watch in watches:
            await watch.has_tried.wait()
        yield


class ServiceWatch:
    def __init__(
        self,
        client: AsyncClient,
        fleet: Fleet,
        namespace: str | None,
        service: str,
        memberships: dict[str, Membership],
        tls: ClientTls | None,
    ) -> None:
        self.has_tried = asyncio.Event()
        self._client = client
        self._fleet = fleet
        self._namespace = namespace
        self._service = service
        self._memberships = memberships
        self._tls = tls
        self._known: set[str] = set()
        self._numbers = itertools.count()

    async def run(self) -> NoReturn:
        is_lost = False
        while True:
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_WATCH_S):
                        async for slices in self._changes():
                            await self._follow(slices)
                            is_lost = False
                            self.has_tried.set()
            except FAILURES as error:
                if not is_lost:
                    logger.warning(
                        "cannot watch %s, so its replicas stay: %s", self._service, explain(error)
                    )
                is_lost = True
            finally:
                self.has_tried.set()
            await asyncio.sleep(_RETRY_S if is_lost else 0)

    async def _changes(self) -> AsyncIterator[Iterable[EndpointSlice]]:
        labels, namespace = {"kubernetes.io/service-name": self._service}, self._namespace
        listed = self._client.list(EndpointSlice, namespace=namespace, labels=labels)
        slices = {each.metadata.name: each async for each in listed}
        yield slices.values()
        async for kind, changed in self._client.watch(
            EndpointSlice,
            namespace=namespace,
            labels=labels,
            resource_version=listed.resourceVersion,
        ):
            slices[changed.metadata.name] = changed
            if kind == "DELETED":
                del slices[changed.metadata.name]
            yield slices.values()

    async def _follow(self, slices: Iterable[EndpointSlice]) -> None:
        # A pod with two address families is in two slices. IPv4 comes last, and so is used.
        ordered = sorted(slices, key=lambda each: each.addressType == "IPv4")
        ready = {name: address for each in ordered for name, address in _ready(each)}
        for name in (self._known - ready.keys()) & self._fleet.replicas.keys():
            self._fleet.start_removing(name)
        self._known = set(ready)
        specs = (
            ReplicaSpec(name, address, self._memberships, self._tls, self._label(name, address))
            for name, address in ready.items()
        )
        if new := [spec for spec in specs if not self._fleet.has(spec)]:
            await self._fleet.add(*new)

    def _label(self, name: str, address: ReplicaAddress) -> str:
        """An endpoint that is no pod has only its address for a name."""
        return f"{self._service}/{next(self._numbers)}" if name in address.grpc else name


def _ready(endpoints: EndpointSlice) -> Iterator[tuple[str, ReplicaAddress]]:
    def port(purpose: str) -> int:
        named = (each.port for each in endpoints.ports or () if purpose in (each.name or ""))
        return next(named, None) or _USUAL_PORTS[purpose]

    for endpoint in endpoints.endpoints or ():
        state, host = endpoint.conditions, endpoint.addresses[0]
        if not state or (state.ready is not False and not state.terminating):
            name = endpoint.targetRef.name if endpoint.targetRef else None
            yield (
                name or host,
                ReplicaAddress(*(host_port(host, port(each)) for each in _USUAL_PORTS)),
            )
