"""One replica as the gateway knows it: what it holds, whether it is up, and its load."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import aiohttp

from headrace.core.addresses import ReplicaAddress
from headrace.core.contracts.model_config import ModelConfig
from headrace.core.errors import RequestError
from headrace.core.names import VERSION_PARAMETER
from headrace.scheduler import model_configs
from headrace.scheduler.policy.load import ModelLoad, ReplicaLoad, Report
from headrace.scheduler.upstreams.scrape import scrape
from headrace.scheduler.upstreams.triton import TritonUpstream

logger = logging.getLogger(__name__)

_INDEX_PERIOD_S = 1.0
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
    address: ReplicaAddress
    memberships: Mapping[str, Membership] = field(default_factory=dict)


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
        self.streams: bool = config.model_transaction_policy.decoupled


class Replica:
    def __init__(
        self, spec: ReplicaSpec, scrape_interval_s: float, on_change: Callable[[], None]
    ) -> None:
        self.spec = spec
        self.upstream = TritonUpstream(spec.address.grpc)
        self.load = ReplicaLoad()
        self.models: dict[str, HostedModel] = {}
        """What it held when it last answered."""
        self.problem: str | None = "it has not been asked yet"
        self.draining = False
        self.report: Report | None = None
        self._scrape_interval_s = scrape_interval_s
        self._on_change = on_change
        self._configs_read_s = -math.inf
        self._watchers: list[asyncio.Task[None]] = []

    @property
    def up(self) -> bool:
        return self.problem is None

    async def start(self, session: aiohttp.ClientSession) -> None:
        """Take a first look, and keep looking."""
        await self._read_index()
        if self.up:
            await self._scrape(session)
        # Apart, so that a metrics page that hangs does not delay news of the replica's health.
        self._watchers = [
            asyncio.create_task(self._watch_index()),
            asyncio.create_task(self._watch_metrics(session)),
        ]

    async def stop(self, reason: str) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        self.problem = reason
        self._on_change()
        await asyncio.gather(*self._watchers, return_exceptions=True)
        await self.upstream.close(_CLOSE_GRACE_S)

    def mark_down(self, problem: str) -> None:
        """Send it nothing more until it answers again."""
        if problem != self.problem and not any(each.done() for each in self._watchers):
            logger.warning("replica %s is down: %s", self.spec.name, problem)
            self.problem = problem
            self._on_change()

    async def _watch_index(self) -> None:
        while True:
            await asyncio.sleep(_INDEX_PERIOD_S)
            await self._read_index()

    async def _watch_metrics(self, session: aiohttp.ClientSession) -> None:
        while True:
            await asyncio.sleep(self._scrape_interval_s)
            if self.up:
                await self._scrape(session)

    async def _read_index(self) -> None:
        try:
            versions = await self.upstream.ready_versions()
            if self._is_current(versions):
                return
            configs = {name: await self.upstream.config(name) for name in versions}
        except RequestError as error:
            self.mark_down(str(error))
            return
        self.models = {
            name: HostedModel(self, name, configs[name], versions[name]) for name in configs
        }
        for name, model in self.models.items():
            model.load.reaches = model_configs.reached_models(name, configs)
        if not self.up:
            logger.info(
                "replica %s is up, with %s", self.spec.name, ", ".join(configs) or "no model"
            )
        self.problem = None
        self._configs_read_s = time.monotonic()
        self._on_change()

    def _is_current(self, versions: dict[str, frozenset[str]]) -> bool:
        known = {name: model.versions for name, model in self.models.items()}
        recent = time.monotonic() - self._configs_read_s < _CONFIG_PERIOD_S
        return self.up and recent and versions == known

    async def _scrape(self, session: aiohttp.ClientSession) -> None:
        self.report = await scrape(session, self.spec.address.metrics)
        if self.report:
            fresh_s = max(_MIN_FRESH_S, _SCRAPES_UNTIL_STALE * self._scrape_interval_s)
            self.load.absorb(self.report, expires_s=time.monotonic() + fresh_s)
