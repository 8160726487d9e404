"""Which lines a request may join, going by the config and by the control process's weights."""

import asyncio
import logging
import time
from collections import Counter
from random import Random

from headrace.core.config.schema import Config
from headrace.core.errors import Code, Overloaded, RequestError
from headrace.core.names import PolicyName
from headrace.scheduler.access.quotas import Quotas
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.fleet.replica import HostedModel
from headrace.scheduler.placement.plan import Course
from headrace.scheduler.placement.queue import Line
from headrace.scheduler.placement.spill import SpillCap
from headrace.scheduler.policy.groups import PoolGroup, Split, arrange
from headrace.scheduler.policy.health import Fault
from headrace.scheduler.policy.jobs import Job
from headrace.scheduler.policy.router import TICK_S, Router
from headrace.scheduler.policy.weights import Override, Weights
from headrace.scheduler.telemetry.demand import DemandGauge
from headrace.scheduler.telemetry.meter import Meter
from headrace.scheduler.telemetry.reports import Demand

logger = logging.getLogger(__name__)

_ANYWHERE = Split({(): 1.0})


class Placement:
    def __init__(self, config: Config, fleet: Fleet, quotas: Quotas) -> None:
        self.retries: Counter[tuple[str, str]] = Counter()
        """By model, and whether each was a retry, a hedge, a resume, a failover or a spill."""
        self.meter = Meter(config, fleet, time.time())
        self.weights = Weights()
        self.split: dict[str, Split] = {}
        self.demands: list[Demand] = []
        self._gauges: dict[Line, DemandGauge] = {}
        self._config = config
        self._fleet = fleet
        self._quotas = quotas
        self._source = Random()
        self._lines: dict[tuple[str, str, PoolGroup], Line] = {}
        self._only_lines: dict[str, list[Line]] = {}
        self._caps: dict[tuple[str, PoolGroup], SpillCap] = {}
        self._arrange()
        fleet.on_change = self.refresh

    def configure(self, config: Config) -> None:
        if config is not self._config:
            self.meter.seal(time.time())  # at the old prices
        self._config = self.meter.config = config
        settings = config.gateway
        for line in self._lines.values():
            policy = self._policy(line.name, line.pools)
            line.router.configure(policy, settings.max_waiting, settings.tenant_shares)
        self._arrange()

    def set_weights(self, weights: Weights) -> None:
        if weights.version > self.weights.version:
            self.weights = weights
            self._arrange()

    def waiting(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for line in self._lines.values():
            counts[line.name] += line.router.waiting.count
        return counts

    def sample_demands(self, now_s: float) -> None:
        self.demands = []
        for name, split in self.split.items():
            counted: set[str] = set()
            for group in (*split.shares, *split.standby, *split.spill, (split.candidate or "",)):
                if group != ("",) and counted.isdisjoint(group):
                    counted.update(group)
                    if (line := self._line(name, "", group)) not in self._gauges:
                        self._gauges[line] = DemandGauge(line, now_s)
                    self.demands.append(self._gauges[line].sample(now_s))

    def course(self, name: str, job: Job, version: str = "") -> Course:
        """For a known model."""
        if (only := self._only_lines.get(name)) and not (version or job.pool or job.inside_only):
            return Course(self, only)
        if job.pool:
            return Course(
                self, [self._line(name, "", (job.pool,))], watched=job.purpose == "shadow"
            )
        split = self.split.get(name, _ANYWHERE)

        def usable(group: PoolGroup) -> bool:
            return self.allows(name, group, job)

        ranked = filter(usable, split.ranked(job.session, self._source))
        lines = [self._line(name, version, group) for group in ranked]
        if not lines and job.inside_only:
            message = f"only an outside vendor serves {name}, which this tenant's keys forbid"
            raise RequestError(Code.PERMISSION_DENIED, message)
        if not lines:
            raise RequestError(
                Code.UNIMPLEMENTED, f"the pools that serve {name} take only plain text"
            )
        if len(split.shares) == 1 and not (split.standby or split.spill or split.candidate):
            self._only_lines.setdefault(name, [self._line(name, "", *split.shares)])
        spill = filter(usable, split.spill)
        caps = {self._line(name, version, group): self._caps[name, group] for group in spill}
        # Both sides of a comparison must draw on the same requests.
        watched = split.candidate is not None and usable((split.candidate,))
        return Course(self, lines, caps, watched=watched)

    def allows(self, name: str, group: PoolGroup, job: Job) -> bool:
        if not group:  # fronted with no config, so any OpenAI server may be a vendor's
            hosts = self._fleet.directory.hosts.get(name, ())
            return not (job.inside_only and any(each.speaks_openai for each in hosts))
        pools = [self._pools[name][each] for each in group]
        if job.inside_only and any(pool.is_outside for pool in pools):
            return False
        return not (job.needs_tokens and all(pool.openai for pool in pools))

    def refresh(self) -> None:
        for line in self._lines.values():
            line.refresh()

    def blame(self, host: HostedModel, fault: Fault, error: RequestError) -> None:
        health, now_s = host.load.health, time.monotonic()
        if fault is Fault.UNREACHED:
            host.replica.mark_down(str(error))
        elif isinstance(error, Overloaded):
            health.resting_until_s = now_s + error.retry_after_s
            asyncio.get_running_loop().call_later(error.retry_after_s + TICK_S, self.refresh)
            self.refresh()
        elif fault in (Fault.SERVER, Fault.LOST) and health.failed(now_s):
            logger.warning(
                "%s on %s is ejected: it keeps failing", host.name, host.replica.spec.name
            )
            self.refresh()

    def _arrange(self) -> None:
        pooled, overrides = self._config.pooled, self.weights.models
        self._pools = {name: model.pools for name, model in pooled.items()}
        self.split = {
            name: arrange(model, overrides.get(name, Override())) for name, model in pooled.items()
        }
        gateways = max(self._config.gateway.cluster_size, self.weights.gateways)
        self._caps = {
            (name, (key,)): SpillCap(name, key, pool, self._quotas, gateways)
            for name, pools in self._pools.items()
            for key, pool in pools.items()
            if pool.spill
        }
        self._only_lines.clear()

    def _line(self, name: str, version: str, group: PoolGroup) -> Line:
        if (line := self._lines.get((name, version, group))) is None:
            if version:
                self._fleet.hosts(name, version)  # or clients could invent lines without end
            settings, policy = self._config.gateway, self._policy(name, group)
            router = Router(policy, Random(), settings.max_waiting, settings.tenant_shares)
            self._lines[name, version, group] = line = Line(
                name, version, group, router, self._fleet
            )
            line.refresh()
        return line

    def _policy(self, name: str, group: PoolGroup) -> PolicyName:
        """A vendor's one address hides many replicas, whose pace is not ours to keep."""
        model = self._config.pooled.get(name)
        pool = model.pools.get(group[0]) if model and len(group) == 1 else None
        is_vendor = pool and pool.openai and pool.is_outside
        return "round-robin" if is_vendor else self._config.gateway.policy
