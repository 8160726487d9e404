"""How many requests a group would have open if it had room for all that come to it.

Counting the queue itself would ask for ever more replicas while the first ones start. So what is
queued, refused or spilled counts by Little's law: its rate, times how long an answer takes.
"""

from headrace.scheduler.placement.queue import Line
from headrace.scheduler.telemetry.reports import Demand, ReplicaUse

_MEMORY = 0.8
_LONGEST_ANSWER_S = 60.0
_CLEARED_IN_S = 30.0


class DemandGauge:
    def __init__(self, line: Line, now_s: float) -> None:
        self._line = line
        self._sampled_s = now_s
        self._counts = line.arrived, line.placed
        self._running = self._placed_per_s = 0.0

    def sample(self, now_s: float) -> Demand:
        line, elapsed_s = self._line, max(now_s - self._sampled_s, 1e-3)
        arrived, placed = line.arrived - self._counts[0], line.placed - self._counts[1]
        self._sampled_s, self._counts = now_s, (line.arrived, line.placed)
        hosts = line.holders()
        running = sum(host.load.requests for host in hosts)
        self._running = _MEMORY * self._running + running
        self._placed_per_s = _MEMORY * self._placed_per_s + placed / elapsed_s
        answer_s = min(self._running / (self._placed_per_s or 1e-9), _LONGEST_ANSWER_S)
        unserved_per_s = max(0, arrived - placed) / elapsed_s
        backlog_per_s = line.router.waiting.count / _CLEARED_IN_S

        replicas = []
        for host in hosts:
            report = host.replica.report
            engine = report.engines.get(host.name) if report else None
            use = ReplicaUse(
                host.replica.spec.name, host.pool_of(line.name) or "", host.load.requests
            )
            if engine:
                use.active, use.kv_share = engine.active_requests, engine.kv_share
            elif report:  # one stream can keep a GPU busy, so this says little of an LLM
                use.gpu_utilization = None if host.takes_tokens else report.gpu_utilization
            replicas.append(use)
        concurrency = running + (unserved_per_s + backlog_per_s) * answer_s
        return Demand(line.name, list(line.pools), concurrency, replicas)
