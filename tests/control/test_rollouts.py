import math
from collections import Counter
from random import Random

import numpy as np
import pytest

from headrace.control.plane.prober import read_probes
from headrace.control.rollouts.probes import Baselines, Probe
from headrace.control.rollouts.rollout import Rollout, Stage
from headrace.control.rollouts.sequential import Drops, quantile, rate
from headrace.control.rollouts.traffic import Traffic
from headrace.core.config.schema import Llm
from headrace.core.errors import ConfigError
from headrace.scheduler.telemetry.reports import Tally, bucket_of

MODEL = Llm.model_validate(
    {"source": "x", "pools": {"old": {"replicas": 1}, "new": {"replicas": 1, "weight": 0}}}
)
# Each prompt's answer in two wordings.
WORDINGS = {
    "Why does ice float?": ("Ice is less dense than water.", "Water is more dense than ice is."),
    "What is a compiler?": (
        "It turns source code into machine code.",
        "A tool that makes machine code from source.",
    ),
    "What causes tides?": (
        "The gravity of the moon pulls on the sea.",
        "Mostly the moon, whose gravity pulls the oceans.",
    ),
    "How do bees help?": (
        "They carry pollen between flowers.",
        "Bees carry pollen to other flowers as they feed.",
    ),
}


def started(*shares, **settings):
    traffic, stages = Traffic(), [Stage(share=each) for each in (*shares, 1)]
    settings = {"hold_s": 1, "judges_quality": False} | settings
    traffic.start(MODEL, Rollout(candidate="new", control=[], stages=stages, **settings), 1)
    return traffic


def run(traffic, start_s, seconds, seed=0, rps=100, errors=0.0, slowdown=1):
    """Give the time at which the rollout ended, if it did."""
    source = np.random.default_rng(seed)

    def tally(count, errors, slowdown):
        failed = int(source.binomial(count, errors))
        times = slowdown * source.lognormal(-1, 0.5, count - failed)
        return Tally(count - failed, failed, dict(Counter(map(bucket_of, times.tolist()))))

    for now_s in range(start_s, start_s + seconds):
        theirs = round(rps * traffic.rollout.stage.share)
        seen = {"old": tally(rps - theirs, 0, 1), "new": tally(theirs, errors, slowdown)}
        traffic.rollout.observe(seen, now_s, now_s + 1)
        traffic.step(MODEL, now_s + 1)
        if not traffic.active:
            return now_s
    return None


def probe(traffic, baselines, rounds, new, references=False):
    probes = [Probe(prompt, said[:1] * references) for prompt, said in WORDINGS.items()]
    source = Random(0)
    for _ in range(rounds):
        drawn = baselines.draw(probes, ["old", "new"], source)
        answers = {
            "old": [WORDINGS[each.prompt][0] for each in drawn],
            "new": [new(WORDINGS[each.prompt]) for each in drawn],
        }
        traffic.score(MODEL, drawn, answers, baselines, 0.2, 2)
        traffic.step(MODEL, 2)


def test_intervals_hold_at_every_look():
    source, missed = np.random.default_rng(0), 0
    for _ in range(100):
        hits = np.cumsum(source.binomial(20, 0.05, 40)).tolist()
        looks = (rate(hit, 20 * (look + 1)) for look, hit in enumerate(hits))
        missed += any(not each.low <= 0.05 <= each.high for each in looks)
    assert missed <= 2
    assert rate(0, 1000).high < 0.01 < rate(0, 500).high


def test_quantile_has_no_upper_bound_until_there_is_a_tail_to_see():
    def p99(count):
        return quantile(dict(Counter(map(bucket_of, np.linspace(0, 1, count).tolist()))), 0.99)

    assert p99(300).high == math.inf
    assert 0.85 < p99(5000).low < 0.99 < p99(5000).high < 1.06


def test_mean_drop_is_bracketed():
    drops = Drops()
    for drop in np.random.default_rng(0).uniform(0.2, 0.8, 300).tolist():
        drops.add(drop, 0.2)
    assert 0.35 < drops.mean.low <= 0.5 <= drops.mean.high < 0.65


@pytest.mark.parametrize("seed", range(5))
def test_equal_pools_complete(seed):
    traffic = started(0.25, 0.5)
    run(traffic, 1, 1000, seed)
    assert traffic.rollout.state == "completed"
    assert traffic.split(MODEL).serving == ["new"]


@pytest.mark.parametrize("healthy_s", [0, 300])
@pytest.mark.parametrize(
    ("fault", "reason"), [({"errors": 0.05}, "errors"), ({"slowdown": 2}, "whole answer")]
)
def test_fault_is_rolled_back_in_30_simulated_seconds(fault, reason, healthy_s):
    traffic = started(0.25, hold_s=3600)
    assert run(traffic, 1, healthy_s) is None
    assert run(traffic, 1 + healthy_s, 30, **fault)
    assert traffic.barred["new"].startswith(reason)
    assert traffic.split(MODEL).in_use == ["old"]


@pytest.mark.parametrize(("rps", "quality"), [(0, False), (4, False), (100, True)])
def test_too_little_data_never_promotes(rps, quality):
    traffic = started(0.25, judges_quality=quality)
    assert run(traffic, 1, 200, rps=rps) is None
    assert traffic.rollout.awaited()


def test_pause_holds_the_stage_but_not_the_guardrails():
    traffic = started(0.25)
    traffic.rollout.state = "paused"
    assert run(traffic, 1, 200) is None
    assert not traffic.rollout.awaited()
    assert run(traffic, 201, 30, errors=0.5)


def test_other_wording_passes_and_a_later_decline_is_caught():
    traffic, baselines = started(0.25, judges_quality=True), Baselines()
    probe(traffic, baselines, 40, lambda said: said[1])
    run(traffic, 1, 1000)
    probe(traffic, baselines, 200, lambda said: said[1])
    assert traffic.split(MODEL).serving == ["new"]
    probe(traffic, baselines, 5, lambda _: "As an assistant I cannot say")
    assert traffic.rollout.state == "rolled back"
    assert traffic.split(MODEL).serving == ["old"]


@pytest.mark.parametrize("references", [False, True])
def test_candidate_that_is_bad_from_the_start_is_caught(references):
    traffic = started(0.25, judges_quality=True)
    probe(traffic, Baselines(), 6, lambda _: "I cannot help with that.", references)
    assert traffic.barred["new"].startswith("drop in quality")


def test_last_pool_is_never_barred():
    traffic, baselines, probes = Traffic(), Baselines(), [Probe("q", ("the right answer",))] * 30
    for text in ("the right answer", "nonsense"):
        traffic.score(MODEL, probes, {"old": [text] * 30}, baselines, 0.2, 1)
    assert not traffic.barred
    assert "nothing can replace it" in traffic.events[-1][1]


def test_probes_may_have_no_reference_or_several(tmp_path):
    (tmp_path / "p.csv").write_text("My probes\nQuestion;Answer\na;x\n\na;y\nb;\n")
    assert read_probes(tmp_path / "p.csv") == [Probe("a", ("x", "y")), Probe("b")]
    (tmp_path / "p.txt").write_text("\n".join(map(str, range(201))))
    with pytest.raises(ConfigError, match="200 probes"):
        read_probes(tmp_path / "p.txt")
