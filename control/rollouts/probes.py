"""Scoring pools' answers to a fixed set of prompts.

An answer is scored by GLEU against its prompt's references. Where there are none, the other pools'
first answers stand in, so a pool is never expected to match another's words: only to stay as close
to them as it was. A drop is relative, so that one margin suits short answers and open ones.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean

from pydantic import BaseModel

from headrace.core.text.scores import likeness, words

ROUND_SIZE = 8

_BASELINE_ANSWERS = 3
_FAINTEST = 0.05  # below this, a score says nothing of which answer is better


@dataclass(frozen=True, slots=True)
class Probe:
    prompt: str
    references: tuple[str, ...] = ()
    asked_as: str = ""
    """Whatever else shapes the answer. A change to it calls for new baselines."""

    @property
    def key(self) -> str:
        return hashlib.sha256(repr((self.prompt, self.asked_as)).encode()).hexdigest()[:16]


class Baselines(BaseModel):
    """Each pool's first answers, by pool and probe."""

    answers: dict[str, dict[str, list[str]]] = {}

    def missing(self, probe: Probe, pools: Sequence[str]) -> int:
        return sum(_BASELINE_ANSWERS - len(self._of(pool, probe)) for pool in pools)

    def draw(self, probes: Sequence[Probe], pools: Sequence[str], source: Random) -> list[Probe]:
        """Baselines come first, so that all are taken while a pool is still as it was trusted."""
        wanted = [each for each in probes if self.missing(each, pools)]
        chosen = source.sample(wanted, min(len(wanted), ROUND_SIZE))
        return chosen + source.choices(probes, k=ROUND_SIZE - len(chosen))

    def drop(self, pool: str, probe: Probe, answer: str) -> float | None:
        """From the pool's own baseline. None while the answer goes to make that."""
        own = self.answers.setdefault(pool, {}).setdefault(probe.key, [])
        if len(own) < _BASELINE_ANSWERS:
            own.append(answer)
            return None
        others = [each for name in self.answers if name != pool for each in self._of(name, probe)]
        references, source = probe.references or others, probe.prompt * bool(probe.references)
        before = fmean(likeness(each, references, source) for each in own) if references else 0
        if before < _FAINTEST and not probe.references:
            references = own[:1]
            before = fmean(likeness(each, references) for each in own[1:])
        return _relative(before, likeness(answer, references, source))

    def _of(self, pool: str, probe: Probe) -> list[str]:
        return self.answers.get(pool, {}).get(probe.key, [])


def drops_between(
    probes: Sequence[Probe], control: Sequence[str | None], candidate: Sequence[str | None]
) -> list[float]:
    """With no reference, the candidate's answer need only be about the same thing."""
    ours = {probe: answer for probe, answer in zip(probes, control, strict=True) if answer}
    drops = []
    for probe, answer in zip(probes, candidate, strict=True):
        if answer is None or probe not in ours:
            continue
        if probe.references:
            scores = (
                likeness(each, probe.references, probe.prompt) for each in (ours[probe], answer)
            )
            drops.append(_relative(*scores))
        elif telling := _telling_words(probe, ours):
            drops.append(float(telling.isdisjoint(words(answer.casefold()))))
    return drops


def _telling_words(probe: Probe, answers: Mapping[Probe, str]) -> set[str]:
    """Those of one answer that no other has."""
    others = " ".join(text for each, text in answers.items() if each != probe)
    own = set(words(answers[probe].casefold())) - set(words(others.casefold()))
    return set(filter(str.isalnum, own))


def _relative(before: float, after: float) -> float:
    return (before - after) / max(before, after, _FAINTEST)
