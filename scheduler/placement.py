"""Which lines a request may join, going by the config and by the control process's weights."""

import asyncio
import logging
import time
from collections import Counter
from random import Random

from headrace.core.config.schema import Config
from headrace.core.errors import Code, Overloaded, RequestError
from headrace.core.names import PolicyName
from headrace.core.steering import Override, Steering
from headrace.scheduler.access.quotas import Quotas
from headrace.scheduler.fleet import Fleet
from headrace.scheduler.hybrid.course import Course
from headrace.scheduler.hybrid.demand import DemandGauge
from headrace.scheduler.hybrid.messages import Demand
from headrace.scheduler.hybrid.meter import Meter
from headrace.scheduler.hybrid.spending import SpillCap
from headrace.scheduler.line import Line
from headrace.scheduler.policy.health import Fault
from headrace.scheduler.policy.jobs import Job
from headrace.scheduler.policy.lanes import Lane, Lanes, arrange
from headrace.scheduler.policy.router import TICK_S, Router
from headrace.scheduler.replica import HostedModel

logger = logging.getLogger(__name__)

_ANYWHERE = Lanes({(): 1.0})


class Placement:
    def __init__(self, config: Config, fleet: Fleet, quotas: Quotas) -> None:
        self.retries: Counter[tuple[str, str]] = Counter()
        """By model, and whether each was a retry, a hedge, a resume, a failover or a spill."""
        self.meter = Meter(config, fleet, time.time())
        self.steering = Steering()
        self.lanes: dict[str, Lanes] = {}
        self.demands: list[Demand] = []
        self._gauges: dict[Line, DemandGauge] = {}
        self._config = config
        self._fleet = fleet
        self._quotas = quotas
        self._source = Random()
        self._lines: dict[tuple[str, str, Lane], Line] = {}
        self._only_lines: dict[str, list[Line]] = {}
        self._caps: dict[tuple[str, Lane], SpillCap] = {}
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

    def steer(self, steering: Steering) -> None:
        if steering.version > self.steering.version:
            self.steering = steering
            self._arrange()

    def waiting(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for line in self._lines.values():
            counts[line.name] += line.router.waiting.count
        return counts

    def sample_demands(self, now_s: float) -> None:
        self.demands = []
        for name, lanes in self.lanes.items():
            counted: set[str] = set()
            for lane in (*lanes.shares, *lanes.standby, *lanes.spill, (lanes.candidate or "",)):
                if lane != ("",) and counted.isdisjoint(lane):
                    counted.update(lane)
                    if (line := self._line(name, "", lane)) not in self._gauges:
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
        lanes = self.lanes.get(name, _ANYWHERE)

        def usable(lane: Lane) -> bool:
            return self.allows(name, lane, job)

        ranked = filter(usable, lanes.ranked(job.session, self._source))
        lines = [self._line(name, version, lane) for lane in ranked]
        if not lines and job.inside_only:
            message = f"only an outside vendor serves {name}, which this tenant's keys forbid"
            raise RequestError(Code.PERMISSION_DENIED, message)
        if not lines:
            raise RequestError(
                Code.UNIMPLEMENTED, f"the pools that serve {name} take only plain text"
            )
        if len(lanes.shares) == 1 and not (lanes.standby or lanes.spill or lanes.candidate):
            self._only_lines.setdefault(name, [self._line(name, "", *lanes.shares)])
        spill = filter(usable, lanes.spill)
        caps = {self._line(name, version, lane): self._caps[name, lane] for lane in spill}
        # Both sides of a comparison must draw on the same requests.
        watched = lanes.candidate is not None and usable((lanes.candidate,))
        return Course(self, lines, caps, watched=watched)

    def allows(self, name: str, lane: Lane, job: Job) -> bool:
        if not lane:  # fronted with no config, so any OpenAI server may be a vendor's
            hosts = self._fleet.directory.hosts.get(name, ())
            return not (job.inside_only and any(each.speaks_openai for each in hosts))
        pools = [self._pools[name][each] for each in lane]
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
        pooled, overrides = self._config.pooled, self.steering.models
        self._pools = {name: model.pools for name, model in pooled.items()}
        self.lanes = {
            name: arrange(model, overrides.get(name, Override())) for name, model in pooled.items()
        }
        gateways = max(self._config.gateway.cluster_size, self.steering.gateways)
        self._caps = {
            (name, (key,)): SpillCap(name, key, pool, self._quotas, gateways)
            for name, pools in self._pools.items()
            for key, pool in pools.items()
            if pool.spill
        }
        self._only_lines.clear()

    def _line(self, name: str, version: str, lane: Lane) -> Line:
        if (line := self._lines.get((name, version, lane))) is None:
            if version:
                self._fleet.hosts(name, version)  # or clients could invent lines without end
            settings, policy = self._config.gateway, self._policy(name, lane)
            router = Router(policy, Random(), settings.max_waiting, settings.tenant_shares)
            self._lines[name, version, lane] = line = Line(name, version, lane, router, self._fleet)
            line.refresh()
        return line

    def _policy(self, name: str, lane: Lane) -> PolicyName:
        """A vendor's one address hides many replicas, whose pace is not ours to keep."""
        model = self._config.pooled.get(name)
        pool = model.pools.get(lane[0]) if model and len(lane) == 1 else None
        is_vendor = pool and pool.openai and pool.is_outside
        return "round-robin" if is_vendor else self._config.gateway.policy
