"""All that has been decided of one model's traffic, and the steps that change it."""

from collections.abc import Sequence

from pydantic import BaseModel

from headrace.control.rollouts.probes import Baselines, Probe, drops_between
from headrace.control.rollouts.rollout import Rollout
from headrace.control.rollouts.sequential import Drops
from headrace.core.config.schema import Pooled
from headrace.core.errors import ConfigError, suggest
from headrace.scheduler.policy.groups import Split, arrange
from headrace.scheduler.policy.weights import Override
from headrace.scheduler.telemetry.reports import Answers

_KEPT_EVENTS = 200


class Traffic(BaseModel):
    promoted: list[str] = []
    basis: dict[str, float] = {}
    barred: dict[str, str] = {}
    """The pools that were rolled back, and why."""
    rollout: Rollout | None = None
    """The latest."""
    drift: dict[str, Drops] = {}
    """Of each pool's probes from its own baseline."""
    events: list[tuple[float, str]] = []

    @property
    def active(self) -> Rollout | None:
        return self.rollout if self.rollout and self.rollout.is_active else None

    @property
    def override(self) -> Override:
        rollout = self.active
        return Override(
            promoted=tuple(self.promoted),
            basis=self.basis,
            barred=frozenset(self.barred),
            candidate=rollout.candidate if rollout else None,
            share=rollout.stage.share if rollout else 0,
            shadow=rollout.shadow if rollout and not rollout.stage.share else 0,
        )

    def split(self, model: Pooled) -> Split:
        return arrange(model, self.override)

    def start(self, model: Pooled, rollout: Rollout, now_s: float) -> None:
        name = rollout.candidate
        if self.active:
            raise ConfigError(f"a rollout to {self.active.candidate} is under way; abort it first")
        if name not in model.pools:
            raise ConfigError(f"the model has no pool named {name!r}; {suggest(name, model.pools)}")
        if not model.pools[name].takes_rollouts:
            raise ConfigError(
                f"{name} is an outside vendor; to send it clients' text, give it "
                "`allow_rollout: true` in the config, and reload"
            )
        if self.split(model).serving == [name]:
            raise ConfigError(f"{name} has all the traffic already")
        self.barred.pop(name, None)
        self.drift.pop(name, None)
        self.rollout, rollout.stage.began_s = rollout, now_s
        rollout.control = [each for each in self.split(model).serving if each != name]
        self.note(now_s, f"a rollout to {name} has begun at {rollout.stage.name}")

    def step(self, model: Pooled, now_s: float) -> None:
        if (rollout := self.active) is None:
            return
        if self.split(model).candidate is None:
            self.abort("the config no longer allows it", now_s)
        elif breach := rollout.breach(now_s):
            self._bar(model, rollout.candidate, str(breach), now_s)
        elif rollout.is_due(now_s):
            self.promote(model, now_s)

    def promote(self, model: Pooled, now_s: float) -> None:
        assert self.rollout
        self.rollout.advance(now_s)
        name = self.rollout.candidate
        if self.rollout.state == "completed":
            earlier = self.promoted if self.basis == model.weights else []
            self.promoted = list(dict.fromkeys([name, *earlier]))
            self.basis = model.weights
        self.note(now_s, f"{name} is promoted to {self.rollout.stage.name}")

    def abort(self, reason: str, now_s: float) -> None:
        assert self.rollout
        self.rollout.state, self.rollout.reason = "aborted", reason
        self.barred[self.rollout.candidate] = reason
        self.note(now_s, f"the rollout to {self.rollout.candidate} is aborted: {reason}")

    def reset(self, now_s: float) -> None:
        if self.active:
            self.abort("it was reset", now_s)
        self.promoted, self.barred, self.drift = [], {}, {}
        self.note(now_s, "the config's weights are in force again")

    def score(
        self,
        model: Pooled,
        probes: Sequence[Probe],
        answers: Answers,
        baselines: Baselines,
        margin: float,
        now_s: float,
    ) -> None:
        if (rollout := self.active) and rollout.candidate in answers:
            for control in [each for each in rollout.control if each in answers][:1]:
                for drop in drops_between(probes, answers[control], answers[rollout.candidate]):
                    rollout.stage.quality.add(drop, margin)
        for pool in [each for each in answers if each not in self.barred]:
            drift = self.drift.setdefault(pool, Drops())
            was_worse = drift.is_worse
            for probe, answer in zip(probes, answers[pool], strict=True):
                if answer is not None and (fall := baselines.drop(pool, probe, answer)) is not None:
                    drift.add(fall, margin)
            if drift.is_worse and not was_worse:
                reason = f"its answers to the probes have got more than {margin:.0%} worse"
                self._bar(model, pool, reason, now_s)

    def note(self, now_s: float, text: str) -> None:
        self.events = [*self.events[-_KEPT_EVENTS:], (now_s, text)]

    def _bar(self, model: Pooled, pool: str, reason: str, now_s: float) -> None:
        self.barred[pool] = reason
        rollout = self.rollout
        if rollout and rollout.candidate == pool and rollout.state != "aborted":
            rollout.state, rollout.reason = "rolled back", reason
        split = self.split(model)
        if pool in split.serving or (self.active and not split.candidate):
            del self.barred[pool]
            self.note(now_s, f"{pool} stays in service, as nothing can replace it, but {reason}")
        else:
            self.note(now_s, f"{pool} is rolled back: {reason}")
