"""A seeded discrete-event model of gateways and replicas, which runs the real routers."""

import heapq
import itertools
import math
from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import dataclass
from random import Random
from typing import Any

from headrace.control.simulation.batcher import Batcher, Sequence
from headrace.control.simulation.profiles import Profile
from headrace.control.traffic.results import Measurement, Results, Standard
from headrace.control.traffic.workloads import Request
from headrace.core.config.gateway import GatewaySettings
from headrace.core.config.sections import Objectives
from headrace.core.names import DEFAULT_POLICY, PolicyName
from headrace.scheduler.policy.jobs import Job
from headrace.scheduler.policy.lease import Lease
from headrace.scheduler.policy.load import EngineGauges, ReplicaLoad, Scrape
from headrace.scheduler.policy.router import TICK_S, Router, Verdicts

_DEFAULTS = GatewaySettings()
_MODEL = "model"


@dataclass(frozen=True, slots=True)
class Scenario:
    profile: Profile
    objectives: Objectives
    replicas: int = 8
    policy: PolicyName = DEFAULT_POLICY
    gateways: int = 1
    slow_replicas: int = 0
    slowdown: float = 2.0
    failing_replicas: int = 0
    """They die a third of the way through, and are back at two thirds."""
    scrape_delay_s: float = 0.1
    """How old the gauges are that a scrape brings."""
    streams: bool = True
    seed: int = 0


class _Gateway:
    def __init__(self, scenario: Scenario, source: Random) -> None:
        self.router = Router(scenario.policy, source, _DEFAULTS.max_waiting, {})
        self.loads = [ReplicaLoad().model(_MODEL) for _ in range(scenario.replicas)]
        self.ticking = False


class _Replica:
    def __init__(self, index: int, profile: Profile) -> None:
        self.index = index
        self.batcher = Batcher(profile)
        self.up = True
        self.step_s: float | None = None
        """The length of the step under way."""


def simulate(scenario: Scenario, requests: Items[Request], give_up_at: float = math.inf) -> Results:
    """Replay `requests`. It stops early once more than `give_up_at` have missed."""
    return _Simulation(scenario, requests, give_up_at).run()


class _Simulation:
    def __init__(self, scenario: Scenario, requests: Items[Request], give_up_at: float) -> None:
        self._scenario = scenario
        self._requests = requests
        self._give_up_at = give_up_at
        self._source = Random(scenario.seed)
        profile, slow = scenario.profile, scenario.profile.slowed(scenario.slowdown)
        self._replicas = [
            _Replica(index, slow if index < scenario.slow_replicas else profile)
            for index in range(scenario.replicas)
        ]
        self._gateways = [_Gateway(scenario, self._source) for _ in range(scenario.gateways)]
        self._index_of = {load: at for each in self._gateways for at, load in enumerate(each.loads)}
        self._sequence_of: dict[Any, Sequence] = {}
        standard = Standard(scenario.objectives, profile.idle_prefill_s)
        self._objectives = None if standard.is_empty else scenario.objectives
        self._results = Results(standard)
        self._events: list[tuple[float, int, Callable[..., None], Any]] = []
        self._order = itertools.count()
        self._now_s = self._next_arrival_s = 0.0
        self._failures_s: list[float] = []

    def run(self) -> Results:
        self._tell_who_is_up()
        self._at(self._requests[0].at_s, self._arrive, 0)
        for gateway in self._gateways:
            self._at(self._requests[0].at_s - self._source.random(), self._read_gauges, gateway)
        for replica in self._replicas[::-1][: self._scenario.failing_replicas]:
            for third in (1, 2):
                self._failures_s.append(self._requests[-1].at_s * third / 3)
                self._at(self._failures_s[-1], self._toggle, replica)
        results = self._results
        while len(results.outcomes) < len(self._requests) and results.misses <= self._give_up_at:
            self._now_s, _, action, argument = heapq.heappop(self._events)
            action(argument)
        return results

    def _at(self, time_s: float, action: Callable[..., None], argument: Any) -> None:
        heapq.heappush(self._events, (time_s, next(self._order), action, argument))

    def _arrive(self, index: int) -> None:
        request, now_s = self._requests[index], self._now_s
        self._next_arrival_s = math.inf
        if index + 1 < len(self._requests):
            self._next_arrival_s = self._requests[index + 1].at_s
            self._at(self._next_arrival_s, self._arrive, index + 1)
        # The answer's length stays with the replica. The gateway is told only what a client says.
        job = Job(
            now_s,
            request.prompt_tokens,
            streams=self._scenario.streams,
            prefix=request.prefix,
            objectives=self._objectives,
            kind=request.kind,
            deadline_s=now_s + _DEFAULTS.request_timeout_s,
            owner=request,
        )
        gateway = self._source.choice(self._gateways)
        self._act(gateway, gateway.router.submit(job, now_s))

    def _act(self, gateway: _Gateway, verdicts: Verdicts) -> None:
        for job, verdict in verdicts:
            outcome = Measurement(job.arrived_s, job.prompt_tokens)
            if isinstance(verdict, Lease):
                replica = self._replicas[self._index_of[verdict.load]]
                sequence = self._sequence_of[verdict.answer] = Sequence(
                    job.owner, (verdict, outcome)
                )
                replica.batcher.waiting.append(sequence)
                if replica.step_s is None:
                    self._begin_step(replica)
            else:
                self._results.add(outcome, error="refused")
        if gateway.router.waiting.count and not gateway.ticking:
            gateway.ticking = True
            self._at(self._now_s + TICK_S, self._tick, gateway)

    def _tick(self, gateway: _Gateway) -> None:
        gateway.ticking = False
        self._act(gateway, gateway.router.pump(self._now_s))

    def _begin_step(self, replica: _Replica) -> None:
        batcher, start_s = replica.batcher, self._now_s
        step_s = batcher.plan()
        # Until the next request arrives nothing can disturb these steps, so take them at once.
        if not self._failures_s and not any(each.ticking for each in self._gateways):
            while start_s + 3 * step_s < self._next_arrival_s and batcher.uneventful():
                self._results.add_gap(step_s, len(batcher.decoding))
                batcher.finish()
                start_s, step_s = start_s + step_s, batcher.plan()
        replica.step_s = step_s
        self._at(start_s + step_s, self._end_step, (replica, batcher))

    def _end_step(self, step: tuple[_Replica, Batcher]) -> None:
        (replica, batcher), now_s = step, self._now_s
        if batcher is not replica.batcher or replica.step_s is None:  # it has died meanwhile
            return
        self._results.add_gap(replica.step_s, len(batcher.decoding))
        started, ended = batcher.finish()
        for gateway in self._gateways:
            if witness := gateway.loads[replica.index].pace.witness:
                sequence = self._sequence_of[witness]
                sequence.owner[0].progress(batcher.generated(sequence), now_s)
        for sequence in started if self._scenario.streams else ():
            lease, outcome = sequence.owner
            outcome.first_s = now_s - outcome.sent_s
            lease.progress(1, now_s)
        for sequence in ended:
            self._end(sequence, error=None)
        replica.step_s = None
        if batcher.active:
            self._begin_step(replica)

    def _end(self, sequence: Sequence, error: str | None) -> None:
        lease, outcome = sequence.owner
        outcome.total_s = self._now_s - outcome.sent_s
        outcome.output_tokens = sequence.request.output_tokens
        lease.release(self._now_s, None if error else outcome.output_tokens)
        del self._sequence_of[lease.answer]
        self._results.add(outcome, error)

    def _toggle(self, replica: _Replica) -> None:
        replica.up = not replica.up
        batcher = replica.batcher
        for sequence in [*batcher.waiting, *batcher.prefilling, *batcher.decoding]:
            self._end(sequence, error="the replica died")
        replica.batcher, replica.step_s = Batcher(batcher.profile), None
        self._tell_who_is_up()

    def _tell_who_is_up(self) -> None:
        for gateway in self._gateways:
            loads = [gateway.loads[each.index] for each in self._replicas if each.up]
            gateway.router.set_replicas(loads, self._now_s)

    def _read_gauges(self, gateway: _Gateway) -> None:
        reports = []
        for replica in self._replicas:
            batcher, capacity = replica.batcher, replica.batcher.profile.kv_capacity_tokens
            share = batcher.reserved_tokens / capacity
            gauges = EngineGauges(batcher.active, share, batcher.max_sequences, capacity)
            reports.append(Scrape({_MODEL: gauges}, None))
        self._at(self._now_s + self._scenario.scrape_delay_s, self._scraped, (gateway, reports))
        self._at(self._now_s + _DEFAULTS.scrape_interval_s, self._read_gauges, gateway)

    def _scraped(self, scrape: tuple[_Gateway, list[Scrape]]) -> None:
        gateway, reports = scrape
        for load, report in zip(gateway.loads, reports, strict=True):
            load.replica.absorb(report, self._now_s + 4 * _DEFAULTS.scrape_interval_s)
