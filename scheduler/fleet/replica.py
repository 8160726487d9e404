"""One replica as the gateway knows it: what it holds, whether it is up, and its load."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import aiohttp

from headrace.core.addresses import ReplicaAddress
from headrace.core.config.pools import ClientTls, OpenAiServer
from headrace.core.contracts.model_config import ModelConfig
from headrace.core.errors import Code, RequestError
from headrace.core.names import VERSION_PARAMETER
from headrace.scheduler.fleet import model_configs
from headrace.scheduler.fleet.scrape import scrape
from headrace.scheduler.policy.load import ModelLoad, ReplicaLoad, Scrape
from headrace.scheduler.upstreams.calls import Call
from headrace.scheduler.upstreams.openai.upstream import OpenAiUpstream
from headrace.scheduler.upstreams.triton.upstream import TritonUpstream

logger = logging.getLogger(__name__)

_CONFIG_PERIOD_S = 30.0  # a reload can change a config and nothing in the index
_SCRAPES_UNTIL_STALE = 4
_MIN_FRESH_S = 1.0
_CLOSE_GRACE_S = 1.0


@dataclass(frozen=True, slots=True)
class Membership:
    """A replica's place in a configured model's pool, and its own name for that model."""

    pool: str
    model_name: str


@dataclass(frozen=True, slots=True)
class ReplicaSpec:
    name: str
    address: ReplicaAddress | OpenAiServer
    memberships: Mapping[str, Membership] = field(default_factory=dict)
    tls: ClientTls | None = None

    @property
    def metrics_address(self) -> str | None:
        return self.address.metrics if isinstance(self.address, ReplicaAddress) else None


@dataclass(slots=True)
class Watch:
    """How a fleet's replicas are looked at. Of a gateway's processes, only one `leads`."""

    session: aiohttp.ClientSession
    on_change: Callable[[], None]
    leads: bool
    scrape_period_s: float = 1.0
    index_period_s: float = 1.0


class HostedModel:
    """One model on one replica."""

    def __init__(
        self, replica: "Replica", name: str, config: ModelConfig, versions: frozenset[str]
    ) -> None:
        self.replica = replica
        self.name = name
        self.config = config
        self.versions = versions
        self.load: ModelLoad = replica.load.model(name)
        self.identity = model_configs.identity(config)
        self.build = model_configs.parameter(config, VERSION_PARAMETER)
        self.takes_tokens = model_configs.takes_tokens(config)
        self.takes_salt = any(each.name == "cache_salt" for each in config.input)
        self.speaks_openai = isinstance(replica.upstream, OpenAiUpstream)
        self.load.takes_tensors = not self.speaks_openai
        self.streams: bool = config.model_transaction_policy.decoupled

    def pool_of(self, model: str) -> str | None:
        membership = self.replica.spec.memberships.get(model)
        return membership.pool if membership else None

    @property
    def triton(self) -> TritonUpstream:
        if not isinstance(upstream := self.replica.upstream, TritonUpstream):
            raise RequestError(Code.UNIMPLEMENTED, f"{self.name} takes text, and no other tensors")
        return upstream

    @property
    def openai(self) -> OpenAiUpstream:
        if not isinstance(upstream := self.replica.upstream, OpenAiUpstream):
            raise RequestError(Code.UNAVAILABLE, f"{self.name} has moved to another kind of pool")
        return upstream


class Replica:
    def __init__(self, spec: ReplicaSpec, watch: Watch) -> None:
        self.spec = spec
        self.upstream: TritonUpstream | OpenAiUpstream
        if isinstance(spec.address, ReplicaAddress):
            self.upstream = TritonUpstream(spec.address.grpc, spec.tls)
        else:
            self.upstream = OpenAiUpstream(spec.address, spec.tls)
        self.load = ReplicaLoad()
        self.models: dict[str, HostedModel] = {}
        """What it held when it last answered."""
        self.calls: dict[Call[object], str] = {}
        """Those that are open, and their models."""
        self.problem: str | None = "it has not been asked yet"
        self.draining = False
        self.report: Scrape | None = None
        self.generation = 0
        """It rises when what it holds has changed, or it has come back up."""
        self._watch = watch
        self._configs_read_s = -math.inf
        self._watchers: list[asyncio.Task[NoReturn]] = []

    @property
    def up(self) -> bool:
        return self.problem is None

    async def start(self) -> None:
        """Take a first look, and keep looking."""
        await self._read_index()
        # Apart, so that a metrics page that hangs does not delay news of the replica's health.
        self._watchers = [asyncio.create_task(self._watch_index())]
        if self._watch.leads and (address := self.spec.metrics_address):
            await self._scrape(address)
            self._watchers.append(asyncio.create_task(self._watch_metrics(address)))

    async def stop(self, reason: str) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        self.problem = reason
        self._watch.on_change()
        await asyncio.gather(*self._watchers, return_exceptions=True)
        await self.upstream.close(_CLOSE_GRACE_S)
        self.abandon_calls(reason)

    def mark_down(self, problem: str) -> None:
        """Send it nothing more until it answers again, and then until it has passed a probe."""
        if problem != self.problem and not any(each.done() for each in self._watchers):
            if self._watch.leads:
                logger.warning("replica %s is down: %s", self.spec.name, problem)
            for model in self.models.values() if self.up else ():
                model.load.health.eject(time.monotonic())
            self.problem = problem
            self._watch.on_change()

    def abandon_calls(self, reason: str, model: str | None = None) -> None:
        for call, name in list(self.calls.items()):
            if model in (None, name):
                call.abandon(reason)

    def look_again(self) -> None:
        self._configs_read_s = -math.inf

    def absorb(self, report: Scrape | None) -> None:
        self.report = report
        if report:
            fresh_s = max(_MIN_FRESH_S, _SCRAPES_UNTIL_STALE * self._watch.scrape_period_s)
            self.load.absorb(report, (now_s := time.monotonic()) + fresh_s, now_s)

    async def _watch_index(self) -> NoReturn:
        while True:
            await asyncio.sleep(_jittered(self._watch.index_period_s))
            if self._watch.leads or not self.up or self._configs_read_s == -math.inf:
                await self._read_index()

    async def _watch_metrics(self, address: str) -> NoReturn:
        while True:
            await asyncio.sleep(_jittered(self._watch.scrape_period_s))
            await self._scrape(address)

    async def _scrape(self, address: str) -> None:
        if self.up:
            self.absorb(await scrape(self._watch.session, address))

    async def _read_index(self) -> None:
        asked_s = time.monotonic()
        try:
            versions = await self.upstream.ready_versions()
            if self._is_current(versions):
                return
            configs = {name: await self.upstream.config(name) for name in versions}
        except RequestError as error:
            self.mark_down(str(error))
            # One that is shutting down refuses this too, and its answers may still finish.
            silent = all(each.health.progress_s < asked_s for each in self.load.models.values())
            if error.code is Code.DEADLINE_EXCEEDED and silent:
                self.abandon_calls("the replica has stalled")
            return
        self._configs_read_s = time.monotonic()
        known = {name: (model.config, model.versions) for name, model in self.models.items()}
        if not self.up or known != {name: (configs[name], versions[name]) for name in configs}:
            self._adopt(configs, versions)

    def _adopt(self, configs: dict[str, ModelConfig], versions: dict[str, frozenset[str]]) -> None:
        self.models = {
            name: HostedModel(self, name, configs[name], versions[name]) for name in configs
        }
        for name, model in self.models.items():
            model.load.reaches = model_configs.reached_models(name, configs)
        if not self.up and self._watch.leads:
            logger.info(
                "replica %s is up, with %s", self.spec.name, ", ".join(configs) or "no model"
            )
        self.problem = None
        self.generation += 1
        self._watch.on_change()

    def _is_current(self, versions: dict[str, frozenset[str]]) -> bool:
        known = {name: model.versions for name, model in self.models.items()}
        recent = time.monotonic() - self._configs_read_s < _CONFIG_PERIOD_S
        return self.up and recent and versions == known


def _jittered(period_s: float) -> float:
    """Or a large fleet would all be asked in the same instant."""
    return period_s * random.uniform(0.8, 1.2)
