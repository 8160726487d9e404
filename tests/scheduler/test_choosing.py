from collections import Counter
from random import Random

import pytest

from headrace.core.config.schema import Objectives
from headrace.scheduler.policy.choosing import POLICIES, TokenLoad
from headrace.scheduler.policy.load import EngineGauges, Lease, ReplicaLoad, Report
from headrace.scheduler.policy.objectives import Timing


def loads(count):
    return [ReplicaLoad().model("llm") for _ in range(count)]


def report(load, active, kv_share=0.0):
    load.replica.absorb(Report({"llm": EngineGauges(active, kv_share)}, None), expires_s=10)


def burst(policy, fleet, requests, now_s=0):
    source = Random(0)
    chosen = Counter()
    for _ in range(requests):
        index = policy.choose(fleet, 50, now_s, source)
        Lease(fleet[index], 50)
        chosen[index] += 1
    return [chosen[index] for index in range(len(fleet))]


@pytest.mark.parametrize("name", POLICIES)
def test_burst_is_spread_though_scrapes_say_zero_and_one(name):
    fleet = loads(2)
    report(fleet[0], 0)
    report(fleet[1], 1)
    assert burst(POLICIES[name](), fleet, 8) == [4, 4]


def test_short_prompts_avoid_a_long_prefill_until_it_is_over():
    fleet = loads(2)
    long = Lease(fleet[0], 8000)
    assert burst(TokenLoad(), fleet, 6) == [0, 6]
    long.prefilled()
    assert burst(TokenLoad(), fleet, 4) == [4, 0]


def test_our_own_requests_are_not_counted_again_from_the_scrape():
    (load,) = loads(1)
    with Lease(load, 1), Lease(load, 1):
        pass
    report(load, active=2)  # taken just before they ended
    assert load.foreign(0).requests == 0
    report(load, active=2)
    assert load.foreign(0).requests == 2


def test_stale_report_is_neither_idle_nor_full():
    fleet = loads(2)
    report(fleet[0], active=100, kv_share=0.9)
    assert burst(TokenLoad(), fleet, 10, now_s=11) == [5, 5]


def test_replica_that_reports_nothing_counts_as_typical():
    fleet = loads(3)
    report(fleet[0], active=2)
    report(fleet[1], active=40)
    assert burst(TokenLoad(), fleet, 1) == [1, 0, 0]


@pytest.mark.parametrize(
    ("first_s", "total_s", "objectives", "met"),
    [
        (0.2, 0.55, {"ttft_ms": 200, "tpot_ms": 25}, True),
        (0.21, 0.3, {"ttft_ms": 200, "tpot_ms": 25}, False),
        (0.1, 0.46, {"ttft_ms": 200, "tpot_ms": 25}, False),
        (0.9, 1.1, {"total_ms": 1000}, False),
        (0.9, 1.0, {"total_ms": 1000}, True),
    ],
)
def test_objectives_of_a_ten_token_answer(first_s, total_s, objectives, met):
    timing = Timing(streamed=True)
    timing.record(1, first_s)
    timing.record(9, total_s - 1e-9)
    assert timing.meets(Objectives(**objectives)) is met
