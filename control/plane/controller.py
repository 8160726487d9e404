"""What the control process does with each report, and each second. It keeps all in its state."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from headrace.control.costs.ledger import SILENT_S, Ledger
from headrace.control.plane.prober import Prober, probe_sets
from headrace.control.plane.state import State
from headrace.control.rollouts.traffic import Traffic
from headrace.core.config.schema import Config
from headrace.scheduler.telemetry.reports import ControlReply, Demand, GatewayReport, Round

logger = logging.getLogger(__name__)


class Controller:
    def __init__(self, state: State, config: Config, now_s: float) -> None:
        self.state = state
        self.ledger = Ledger(state.db)
        self.weights = state.publish()
        self._started_s = now_s
        self._heard: dict[str, tuple[GatewayReport, float]] = {}
        """Each process's last report, and when it came."""
        self.configure(config)

    def configure(self, config: Config) -> None:
        sets = probe_sets(config)
        self._probers = {name: Prober(self.state, config, name, sets[name]) for name in sets}
        self.config = config

    def receive(self, report: GatewayReport, now_s: float) -> ControlReply:
        self._heard[report.process] = report, now_s
        if report.final:
            del self._heard[report.process]
        rounds = list[Round | None]()
        with self.state.transaction():
            batches = self.ledger.record(report)
            for name in self._steered():
                with self._traffic(name) as traffic:
                    for batch in batches if traffic.active else ():
                        assert traffic.rollout
                        traffic.rollout.observe(batch.tallies.get(name, {}), batch.start_s, now_s)
                    if prober := self._probers.get(name):
                        prober.take(report.answers, traffic, now_s)
                        if not report.final:
                            rounds.append(prober.next_round(traffic, report.process, now_s))
        return ControlReply(weights=self.weights, rounds=[each for each in rounds if each])

    def tick(self, now_s: float) -> None:
        self._heard = {key: each for key, each in self._heard.items() if now_s - each[1] < SILENT_S}
        has_heard_all = now_s - self._started_s > SILENT_S
        for prober in self._probers.values():
            prober.forget_unless_among(list(self._heard))
        with self.state.transaction():
            if has_heard_all:
                self.ledger.miss_the_silent(list(self._heard), now_s)
            for name in self._steered():
                with self._traffic(name) as traffic:
                    traffic.step(self.config.pooled[name], now_s)
        gateways = len({report.gateway for report, _ in self._heard.values()})
        fewest = 1 if has_heard_all else self.weights.gateways
        self.weights = self.state.publish(max(gateways, fewest))

    def demands(self, now_s: float) -> list[Demand] | None:
        """None if no gateway has reported any lately."""
        recent = (report for report, at_s in self._heard.values() if now_s - at_s < SILENT_S)
        return [demand for report in recent for demand in report.demands] or None

    def _steered(self) -> list[str]:
        known = set(self.state.names(Traffic))
        known |= {name for name, llm in self.config.models.items() if llm.probes}
        return [name for name in self.config.pooled if name in known]

    @contextmanager
    def _traffic(self, name: str) -> Iterator[Traffic]:
        traffic = self.state.read(Traffic, name)
        before = traffic.events
        yield traffic
        self.state.write(name, traffic)
        for event in traffic.events if traffic.events is not before else ():
            if event not in before:
                logger.warning("%s: %s", name, event[1])
