"""The decision after a failure."""

import pytest

from headrace.core.errors import Code, RequestError
from headrace.scheduler.policy.retries import (
    Failure,
    Fault,
    RetryBudget,
    Situation,
    Step,
    final_error,
    next_step,
)

USUAL = {"can_go_on": True, "has_peer": True, "has_sound_peer": True, "has_budget": True}


def failures(story):
    """Such as "REFUSED! LOST", where a replica with ! had just answered, and * needs confirming."""
    found = []
    for word in story.split():
        name = word.rstrip("!*")
        found.append(failure := Failure(Fault[name], RequestError(Code.INTERNAL, name)))
        failure.credible, failure.needs_confirming = "!" in word, "*" in word
    return found


@pytest.mark.parametrize(
    ("story", "unusual", "step"),
    [
        ("BROKEN", {}, Step.RETRY),
        ("BROKEN", {"can_go_on": False}, Step.FAIL),
        ("BROKEN", {"has_peer": False}, Step.FAIL_OVER),
        ("BROKEN", {"has_budget": False}, Step.FAIL_OVER),
        ("LOST", {"has_budget": False}, Step.RETRY),
        ("LOST LOST", {}, Step.FAIL),
        ("UNREACHED UNREACHED UNREACHED", {}, Step.RETRY),
        ("BUSY BUSY BUSY BUSY BUSY", {}, Step.FAIL),
        ("REFUSED!", {}, Step.RETRY),
        ("REFUSED! UNCLEAR", {}, Step.FAIL_OVER),
        ("REFUSED REFUSED", {}, Step.RETRY),
        ("REFUSED REFUSED", {"has_sound_peer": False}, Step.FAIL_OVER),
    ],
)
def test_next_step(story, unusual, step):
    assert next_step(Situation(failures(story), **USUAL | unusual)) is step


@pytest.mark.parametrize(
    ("story", "told"),
    [
        ("REFUSED UNREACHED", "REFUSED"),
        ("BUSY BROKEN", "BUSY"),
        ("BROKEN LOST", "LOST"),
        ("UNCLEAR", "UNCLEAR"),
        ("UNCLEAR*", "the replica failed"),
        ("UNCLEAR* UNCLEAR*", "UNCLEAR"),
    ],
)
def test_client_is_told_what_is_of_most_use(story, told):
    assert str(final_error(failures(story))).startswith(told)


def test_retries_are_limited_to_a_share_of_requests():
    budget, allowed = RetryBudget(), 0
    for request in range(10_000):
        budget.earn()
        if budget.allows(now_s=request / 1000):
            budget.spend()
            allowed += 1
    assert allowed == pytest.approx(100 + 0.2 * 10_000 + 10 * 10, abs=3)
