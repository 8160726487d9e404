"""Whether the replicas of one pool and one build give the same answers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from headrace.control.checkup.exam import Exam
from headrace.control.checkup.findings import Finding, shown
from headrace.core.contracts.rerankers import scores_agree

_MIN_COSINE = 0.98
_MAX_KINDS = 16  # of answers that each replica is compared with, which bounds the work


@dataclass(frozen=True, slots=True)
class _Sample:
    """One replica's answers on one route."""

    exam: Exam
    texts: Sequence[str]
    vectors: Sequence[list[float]] = ()
    scores: Sequence[float] = ()
    verb: str = "it says"


def compare(exams: Iterable[Exam]) -> None:
    """Pools and builds differ on purpose, so neither is compared with another."""
    groups: dict[tuple[str, str, str], list[Exam]] = defaultdict(list)
    for exam in exams:
        if exam.texts or exam.vectors or exam.scores:
            groups[exam.target.model, exam.target.pool, exam.target.build].append(exam)
    for group in groups.values():
        plain = [_Sample(x, list(map(shown, x.texts)), x.vectors, x.scores) for x in group]
        for exam, finding in _findings(plain):
            exam.findings["peers"] = finding
        chats = [_Sample(each, each.chats, verb="a chat gets") for each in group if each.chats]
        for exam, finding in _findings(chats):
            if finding.verdict == "fail" and exam.passed("peers"):
                exam.findings["peers"] = finding


def _findings(group: list[_Sample]) -> list[tuple[Exam, Finding]]:
    camps = _camps(group)
    return [(x.exam, _finding(x, camp, camps, len(group))) for camp in camps for x in camp]


def _camps(group: list[_Sample]) -> list[list[_Sample]]:
    """Those that agree with each other, the largest first."""
    camps: list[list[_Sample]] = []
    for sample in group:
        if camp := next((each for each in camps[:_MAX_KINDS] if _agree(each[0], sample)), None):
            camp.append(sample)
        else:
            camps.append([sample])
        camps.sort(key=len, reverse=True)
    return camps


def _finding(
    sample: _Sample, camp: list[_Sample], camps: list[list[_Sample]], count: int
) -> Finding:
    if count == 1:
        return Finding("unknown", "no other replica of its pool and build answered")
    rival = next((each for each in camps if each is not camp), [])
    if len(camp) > max(1, len(rival)) or any(_agree(sample, x) for x in _larger(camp, camps)):
        return Finding("ok", f"among {count} replicas")
    other = rival[0]
    difference = "its scores differ" if sample.scores else "its vectors differ"
    if sample.texts and other.texts:
        ours, theirs = next(x for x in zip(sample.texts, other.texts, strict=True) if x[0] != x[1])
        difference = f"{sample.verb} {ours}, not {theirs}"
    tie = "; either may be the wrong one" if len(rival) == len(camp) else ""
    return Finding("fail", f"unlike {other.exam.target.replica}, {difference}{tie}")


def _larger(camp: list[_Sample], camps: list[list[_Sample]]) -> list[_Sample]:
    """Two sound replicas may each have drifted on another prompt, and so have been parted."""
    return camps[0][:_MAX_KINDS] if camp is not camps[0] else []


def _agree(one: _Sample, other: _Sample) -> bool:
    """One answer of the three may have drifted."""
    if one.texts and other.texts:
        return sum(a != b for a, b in zip(one.texts, other.texts, strict=True)) <= 1
    if one.vectors and other.vectors:
        return min(map(_cosine, one.vectors, other.vectors)) >= _MIN_COSINE
    return bool(one.scores and other.scores) and scores_agree(one.scores, other.scores)


def _cosine(one: list[float], other: list[float]) -> float:
    lengths = math.hypot(*one) * math.hypot(*other)
    if len(one) != len(other) or not lengths:
        return 0.0
    return sum(a * b for a, b in zip(one, other, strict=True)) / lengths
