"""The guard, second by second, in front of a model of a gateway and two pools."""

import math
import re
from collections import Counter

import numpy as np
import pytest

from headrace.control.rollouts.judging import score_of
from headrace.control.rollouts.pairs import Pairs
from headrace.control.rollouts.probes import Baselines, Probe, ProbeSet, gleu_of
from headrace.control.rollouts.rollout import Rollout, Stage
from headrace.control.rollouts.sequential import quantile, rate
from headrace.control.rollouts.vectors import ProbeScores, ProbeVectors
from headrace.core.config.hybrid import Probes
from headrace.core.config.models import Llm
from headrace.scheduler.telemetry.reports import bucket_of
from support.correctors import REGRESSIONS, made_up_corpus
from support.simulated_rollout import Client, Simulation

CORPUS = made_up_corpus()
SENTENCES = list(CORPUS.corrections)
PROBES = CORPUS.probes(SENTENCES[::3], (2, 3))
UNREFERENCED = dict.fromkeys(SENTENCES[::3], ())


def simulation(probes=PROBES, *, annotator=0, regression=None, **settings):
    found = Simulation(SENTENCES, probes, **settings)
    found.old.answer = CORPUS.corrector(0)
    found.new.answer = CORPUS.corrector(annotator, regression)
    return found


def at_the_end(**settings):
    found = simulation(**settings).start(0)
    assert found.run(60, until=lambda: found.split.guarded)
    assert (found.split.serving, found.run(10)) == (["new"], None)
    return found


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


@pytest.mark.parametrize(
    ("drops", "gap", "verdict"),
    [
        ([0] * 30, 0.2, "passed"),
        ([0] * 29, 0.2, "open"),
        ([0.1] * 15 + [0] * 185, 0.2, "breached"),
        ([0.1] * 5 + [0] * 195, 0.2, "open"),
        ([0.3, -0.3] * 100, 0.1, "open"),
        ([0.3, -0.3] * 100, 0.7, "passed"),
        ([0.3, -0.1] * 100, 0.1, "breached"),
        ([0.3, -0.1] * 100, 0.7, "passed"),
        ([0.7] * 6, 0.2, "breached"),
    ],
)
def test_margin_is_a_share_of_the_way_to_doing_nothing(drops, gap, verdict):
    assert Pairs("", [(0.7, 0.7 - each) for each in drops], gap, 0.2).finding().verdict == verdict


@pytest.mark.parametrize("seed", range(2))
def test_equal_pools_pass_the_shadow_in_a_minute_and_complete(seed):
    run = simulation(seed=seed).start(0, 0.25, 0.5)
    assert run.run(60, until=lambda: run.rollout.at)
    run.run(600, until=lambda: not run.traffic.active)
    assert (run.rollout.state, run.split.serving) == ("completed", ["new"])
    run.copies = 0
    assert (run.run(30), run.copies) == (None, 0)


@pytest.mark.parametrize("name", REGRESSIONS)
def test_regression_is_rolled_back_from_the_shadow_and_from_the_end(name):
    run = simulation(regression=REGRESSIONS[name]).start()
    assert run.run(60)
    assert (run.rollout.state, run.rollout.at) == ("rolled back", 0)
    run = at_the_end()
    run.new.answer = CORPUS.corrector(0, REGRESSIONS[name])
    assert run.run(60)
    assert run.split.in_use == ["old"]


@pytest.mark.parametrize("name", REGRESSIONS)
def test_regression_never_leaves_the_shadow_with_no_references(name):
    run = simulation({"Why is the sky blue?": ()}, regression=REGRESSIONS[name]).start()
    run.run(50)
    assert run.rollout.at == 0


def test_other_answers_wait_for_something_that_can_judge_them():
    run = simulation(UNREFERENCED, annotator=1).start()
    assert run.run(90) is None
    (awaited,) = run.rollout.awaited()
    assert "references for 30 or more, a `probes.scorer` or a `probes.judge`" in awaited.note
    assert (run.split.shadow, run.split.is_eager) == (0.1, False)


@pytest.mark.parametrize(("control_varies", "passes"), [(True, True), (False, False)])
def test_agreement_is_set_against_the_controls_own(control_varies, passes):
    run, source = simulation({"Why?": ()}).start(), np.random.default_rng(0)
    run.new.answer = lambda asked: CORPUS.corrector(source.integers(4))(asked)
    if control_varies:
        run.old.answer = run.new.answer
    run.run(150, until=lambda: run.rollout.at)
    assert (bool(run.rollout.at), run.traffic.barred) == (passes, {})


def likes_the_sun(probe, answer):
    return 0.9 if "sun" in answer else 0.5 if answer != probe.prompt else 0.0


def prefers_the_sun(question):
    first, second = ("sun" in each for each in re.findall(r'number="\d">\n(.*)', question))
    return "Tie." if first == second else "Answer 1" if first else "**2**"


@pytest.mark.parametrize(
    ("measure", "state"),
    [
        ({"scorer": "score.py", "score": likes_the_sun}, "completed"),
        ({"judge": "wise"}, "completed"),
        ({"scorer": "score.py", "score": lambda *both: 1 - likes_the_sun(*both)}, "rolled back"),
        ({"scorer": "score.py", "score": lambda *_: None}, "running"),
    ],
)
def test_scorer_or_judge_decides_where_there_are_no_references(measure, state):
    run = simulation(UNREFERENCED, **measure).start(0)
    run.judge = prefers_the_sun
    run.new.answer = lambda asked: run.old.answer(asked).partition(",")[0] + ", if the sun shines."
    run.run(60, until=lambda: not run.traffic.active)
    assert run.rollout.state == state


@pytest.mark.parametrize(("reply", "note"), [("1", "contradicts itself"), (None, "yet to answer")])
def test_judge_that_favours_a_place_or_fails_gives_no_verdict(reply, note):
    run = simulation(UNREFERENCED, annotator=1, judge="wise").start(0)
    run.judge = lambda _: reply
    assert run.run(50, until=lambda: run.rollout.at) is None
    assert note in run.rollout.quality.note


def test_judge_must_agree_with_itself():
    replies = [["1", "2"], ["2.", " 1"], ["tie", "TIE"], ["1", "1"], ["12", "2"], ["Both", "tie"]]
    assert list(map(score_of, replies)) == [0, 1, 0.5, None, None, None]


@pytest.mark.parametrize("healthy_s", [0, 150])
@pytest.mark.parametrize(
    ("fault", "reason"), [({"error_share": 0.05}, "errors"), ({"median_s": 0.2}, "whole answer")]
)
def test_fault_is_rolled_back_in_30_simulated_seconds(fault, reason, healthy_s):
    run = simulation().start(0.25, hold_s=3600)
    assert run.run(healthy_s) is None
    vars(run.new).update(fault)
    assert run.run(30)
    assert run.traffic.barred["new"].startswith(reason)
    assert run.split.in_use == ["old"]


@pytest.mark.parametrize("copies_are_made", [True, False])
@pytest.mark.parametrize(
    ("objective_s", "fault", "reason"),
    [
        (1, {"median_s": 2.5}, "objectives missed"),
        (None, {"median_s": 2.5}, "whole answer"),
        (None, {"error_share": 0.1}, "errors"),
    ],
)
def test_pool_that_has_it_all_loses_it(objective_s, fault, reason, copies_are_made):
    run = simulation().start(0)
    run.objective_s = objective_s
    run.run(60, until=lambda: run.split.guarded)
    run.copies_are_made = copies_are_made
    vars(run.new).update(fault)
    assert run.run(30)
    assert run.traffic.barred["new"].startswith(reason)


def test_pool_keeps_it_all_when_the_other_would_do_no_better():
    run = at_the_end()
    run.new.median_s = run.old.median_s = 2.5
    run.copies = 0
    assert run.run(200) is None
    assert 1500 <= run.copies < 3500
    run.old.median_s = 0.1
    assert run.run(120)


def test_pool_is_not_barred_while_nothing_can_replace_it():
    run = at_the_end()
    run.new.answer, run.down = str, ["old"]
    assert run.run(30) is None
    assert sum("nothing can replace it" in text for _, text in run.traffic.events) == 1
    run.down = []
    assert run.run(2)


@pytest.mark.parametrize("cohort", [0, 7], ids=["a user", "a tenant"])
@pytest.mark.parametrize("misbehaviour", [{"fails_on": ("new",)}, {"slowdown": 30}])
def test_one_client_cannot_move_traffic(cohort, misbehaviour):
    for run in (simulation().start(0.25, hold_s=3600), at_the_end()):
        run.clients.append(Client(40, cohort, **misbehaviour))
        assert run.run(40) is None


def test_one_clients_good_requests_cannot_promote_what_fails_the_others():
    run = simulation().start(0.25)
    run.clients = [Client(1000, 6), Client(4, fails_on=("new",))]
    run.rollout.hold_s = 20
    run.run(30)
    assert run.rollout.state != "completed"


@pytest.mark.parametrize("rate_rps", [0, 4])
def test_too_little_data_never_promotes(rate_rps):
    run = simulation(rate=rate_rps).start(0.25)
    assert run.run(100) is None
    assert "errors" in [each.name for each in run.rollout.awaited()]


def test_pause_holds_the_stage_but_not_the_guardrails():
    run = simulation().start(0.5)
    run.rollout.state = "paused"
    assert (run.run(80), run.rollout.awaited()) == (None, [])
    run.new.error_share = 0.5
    assert run.run(30)


def test_stage_is_held_for_time_that_has_really_passed():
    run = simulation().start(0, hold_s=300)
    run.run(40)
    run.now_s += 86_400
    assert (run.run(5), run.rollout.awaited(), run.rollout.at) == (None, [], 0)


def test_evidence_is_not_carried_over_to_another_checkpoint():
    run = simulation().start()
    pools = {"old": {"replicas": 1}, "new": {"replicas": 1, "source": "y"}}
    run.guard.model = Llm.model_validate({"source": "x", "pools": pools})
    assert run.run(1)
    assert "serves something else" in run.rollout.reason


@pytest.mark.parametrize("new", [{"replicas": 1, "source": "y"}, None])
def test_promotion_does_not_pass_to_another_checkpoint_of_the_same_name(new):
    run = at_the_end()
    pools = {"old": {"replicas": 1}} | ({"new": new} if new else {})
    model = Llm.model_validate({"source": "x", "pools": pools})
    run.traffic.follow_config(model, 0)
    assert (run.traffic.promoted, run.traffic.split(model).serving) == ([], ["old"])


def test_pool_that_answers_only_the_probes_as_the_control_does_waits():
    run = simulation().start(0)
    run.new.answer = lambda asked: CORPUS.corrector(int(asked not in PROBES))(asked)
    assert run.run(60, until=lambda: run.rollout.at) is None
    assert "but not to live requests" in run.rollout.quality.note


def test_rollout_begins_again_beside_the_pool_that_replaces_its_control():
    pools = {"old": {"replicas": 1}} | {
        name: {"replicas": 1, "weight": 0} for name in ("new", "next")
    }
    model, run = Llm.model_validate({"source": "x", "pools": pools}), at_the_end()
    stages = [Stage(share=each) for each in (0, 0.5, 1)]
    run.traffic.start(model, Rollout(candidate="next", control=[], stages=stages), 0)
    run.traffic.promote(model, 0)
    run.traffic.bar("new", "it got worse", 0)
    run.traffic.follow_config(model, 0)
    assert (run.rollout.control, run.traffic.split(model).serving) == (["old"], ["old"])


def test_fault_in_what_most_of_the_traffic_sends_is_rolled_back():
    run = at_the_end()
    run.clients += [Client(120, cohort, fails_on=("new",)) for cohort in (6, 7)]
    assert run.run(30)


@pytest.mark.parametrize(
    ("theirs", "verdict"), [("{} 1.01 3", "passed"), ("{} -9 -3", "breached"), ("{} 1", "breached")]
)
def test_embedders_vectors_must_match(theirs, verdict):
    probes = tuple(Probe(str(at)) for at in range(32))
    found = ProbeVectors(ProbeSet(probes), Probes(), gleu_of, Baselines())
    shapes = {"old": "{} 1 3", "new": theirs}
    found.take(probes, {pool: [shapes[pool].format(at % 3) for at in range(32)] for pool in shapes})
    assert [each.finding().verdict for each in found.between("old", "new")] == [verdict]


@pytest.mark.parametrize(
    ("theirs", "verdict"),
    [
        ("8.1 -9.2 -11", "passed"),
        ("-9 8 -11", "breached"),
        ("1 0 0", "breached"),
        ("8", "breached"),
    ],
)
def test_rerankers_scores_must_match_in_order_and_in_scale(theirs, verdict):
    probes = tuple(Probe(str(at)) for at in range(32))
    found = ProbeScores(ProbeSet(probes), Probes(), gleu_of, Baselines())
    found.take(probes, {"old": ["8 -9 -11"] * 32, "new": [theirs] * 32})
    assert [each.finding().verdict for each in found.between("old", "new")] == [verdict]
