"""The control process's own guard, in front of a model of a gateway and two pools.

Time passes a second at a step. Requests are counted as a gateway counts them, a second late.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from random import Random

from headrace.control.rollouts.answers import ProbeAnswers
from headrace.control.rollouts.guard import Guard, Probing
from headrace.control.rollouts.probes import Baselines, Probe, ProbeSet, cached_likeness, gleu_of
from headrace.control.rollouts.rollout import Rollout, Stage
from headrace.control.rollouts.rounds import Rounds
from headrace.control.rollouts.traffic import Traffic
from headrace.core.config.hybrid import Probes
from headrace.core.config.models import Llm
from headrace.scheduler.policy.signs import signs_in
from headrace.scheduler.telemetry.reports import Tally, bucket_of

MODEL = Llm.model_validate(
    {"source": "x", "pools": {"old": {"replicas": 1}, "new": {"replicas": 1, "weight": 0}}}
)

_signs_in = lru_cache(maxsize=None)(signs_in)


@dataclass
class Pool:
    answer: Callable[[str], str] = str
    median_s: float = 0.1
    spread: float = 0.3
    error_share: float = 0.0


@dataclass
class Client:
    """Some of the requests. Each of those that have no `cohort` is of any user of one tenant."""

    rate: float
    cohort: int | None = None
    slowdown: float = 1
    fails_on: tuple[str, ...] = ()


class Simulation:
    def __init__(self, sentences, probes, *, seed=0, rate=100, score=gleu_of, **settings):
        self.old, self.new = Pool(), Pool()
        self.clients = [Client(rate)]
        self.objective_s = self.judge = None
        self.down, self.copies_are_made = (), True
        self.traffic, self.now_s, self.copies = Traffic(), 1000, 0
        self._sentences, self._source = list(sentences), Random(seed)
        asked = ProbeSet(tuple(Probe(prompt, tuple(given)) for prompt, given in probes.items()))
        answers = ProbeAnswers(asked, Probes(**settings), score, Baselines())
        rounds = Rounds("m", Probes(**settings), answers, Random(seed))
        self.guard = Guard(MODEL, Probing(answers, rounds, is_configured=True))
        self._answers = {}

    @property
    def rollout(self):
        return self.traffic.rollout

    @property
    def split(self):
        return self.traffic.split(MODEL)

    def start(self, *shares, hold_s=5, **settings):
        stages = [Stage(share=each) for each in (*(shares or (0, 0.05, 0.25, 0.5)), 1)]
        settings = {"begins_eagerly": True, "hold_s": hold_s} | settings
        rollout = Rollout(candidate="new", control=[], stages=stages, **settings)
        self.traffic.start(MODEL, rollout, self.now_s)
        return self

    def force(self):
        while self.traffic.active:
            self.traffic.promote(MODEL, self.now_s)

    def run(self, seconds, until=lambda: False):
        """The seconds until a pool was barred or `until` held. None if neither came about."""
        for elapsed_s in range(1, seconds + 1):
            tallies = self._serve()
            self.now_s += 1
            self.guard.observe(self.traffic, tallies, self.now_s)
            asked = self.guard.exchange_probes(self.traffic, self._answers, "gateway", self.now_s)
            self._answers = {asked.id: self._probe(asked)} if asked else {}
            self.guard.step(self.traffic, self.down, self.now_s, self.now_s)
            if self.traffic.barred or until():
                return elapsed_s
        return None

    def _probe(self, asked):
        if asked.model != "m":
            return {"": list(map(self.judge, asked.prompts))}
        return {each: list(map(getattr(self, each).answer, asked.prompts)) for each in asked.pools}

    def _serve(self):
        source, split = self._source, self.split
        tallies = defaultdict(lambda: defaultdict(Tally))
        share = split.shares.get(("new",), 0)
        copied = 0.75 if split.is_eager else split.shadow  # a pool of equal size has room for these
        for client in self.clients:
            for _ in range(int(client.rate + source.random())):
                asked, cohort = source.choice(self._sentences), client.cohort
                is_new = source.random() < share if cohort is None else share > 0
                pool, cohort = (
                    "new" if is_new else "old",
                    source.getrandbits(1) if cohort is None else cohort,
                )
                said = self._ask(pool, client, asked, tallies[pool][cohort])
                if not (self.copies_are_made and source.random() < copied):
                    continue
                self.copies += 1
                tally = tallies[split.alternative][cohort]
                _compare(said, self._ask(split.alternative, client, asked, tally), tally)
                if split.candidate and source.random() < 0.15:
                    _compare(said, getattr(self, pool).answer(asked), tallies[pool][cohort])
        return tallies

    def _ask(self, name, client, asked, tally):
        pool, source = getattr(self, name), self._source
        if name in client.fails_on or source.random() < pool.error_share:
            tally.failed += 1
            return None
        took_s = client.slowdown * pool.median_s * source.lognormvariate(0, pool.spread)
        bucket, said = bucket_of(took_s), pool.answer(asked)
        tally.answered, tally.examined = tally.answered + 1, tally.examined + 1
        tally.total[bucket] = tally.total.get(bucket, 0) + 1
        if self.objective_s:
            tally.timed, tally.missed = tally.timed + 1, tally.missed + (took_s > self.objective_s)
        for sign in _signs_in(asked, said, "stop"):
            tally.signs[sign] = tally.signs.get(sign, 0) + 1
        return said


def _compare(real, copy, tally):
    if real is not None and copy is not None:
        tally.compared, tally.same = tally.compared + 1, tally.same + (real == copy)
        tally.agreement += cached_likeness(copy, (real,))
