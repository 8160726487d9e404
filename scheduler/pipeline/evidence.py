"""What a request's failures say of the replicas that it met."""

import logging
from collections.abc import Iterator

from headrace.scheduler.fleet.replica import HostedModel
from headrace.scheduler.pipeline.outcome import Attempt, Outcome
from headrace.scheduler.placement.pools import Placement
from headrace.scheduler.policy.health import Health
from headrace.scheduler.policy.retries import Failure, Fault
from headrace.scheduler.policy.router import TICK_S

logger = logging.getLogger(__name__)


def note_failure(host: HostedModel, failure: Failure, placement: Placement) -> None:
    """What cannot wait for the request's outcome."""
    health, now_s = host.load.health, placement.clock.now()
    failure.credible, failure.batched = health.is_proven, host.batches
    health.failed(now_s)
    if failure.fault is Fault.UNREACHED:
        host.replica.mark_down(failure.cause)
    elif failure.rest_s:
        health.resting_until_s = now_s + failure.rest_s
        placement.clock.call_later(failure.rest_s + TICK_S, placement.refresh)
        placement.refresh()


def judge(outcome: Outcome, placement: Placement) -> None:
    now_s = placement.clock.now()
    for attempt in outcome.attempts:
        if (failure := attempt.failure) is None:
            continue
        host, health = attempt.host, attempt.host.load.health
        if failure.fault is Fault.BUSY and (failure.rest_s or health.is_only_busy(now_s)):
            continue  # it stays avoided for a while, and that is all
        health.judged()
        peer = next(_peers_that_did_better(attempt, failure, outcome), None)
        if peer and health.strike(peer, attempt.ended_s, now_s):
            logger.warning(
                "%s on %s is ejected: it fails what others answer (%s)",
                host.name,
                host.replica.spec.name,
                "it refuses them" if failure.fault is Fault.REFUSED else failure.cause,
            )
            placement.refresh()


def _peers_that_did_better(
    attempt: Attempt, failure: Failure, outcome: Outcome
) -> Iterator[Health]:
    others = [
        each for each in outcome.attempts if each is not attempt and each.part == attempt.part
    ]
    for other in others:
        # Pools may differ in what they accept, so only its own pool can prove a refusal wrong.
        is_comparable = not failure.is_refusal or other.pool == attempt.pool
        if other.made_progress and not other.failure and is_comparable:
            yield other.host.load.health
    if not (failure.is_refusal or any(each.failure for each in others)):
        # The request could not be tried again. Peers that have answered others meanwhile will do.
        since_s = attempt.host.load.health.failing_since_s
        yield from (each.health for each in attempt.queue.hosts if each.health.answered_s > since_s)
