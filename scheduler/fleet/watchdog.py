"""Noticing replicas that have stalled, and bringing ejected ones back, by real inferences."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NoReturn

from headrace.core.contracts.encoders import write_texts
from headrace.core.errors import RequestError
from headrace.core.requests import TokenRequest
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.fleet.replica import HostedModel
from headrace.scheduler.policy.health import Fault, classify
from headrace.scheduler.policy.load import ModelLoad
from headrace.scheduler.upstreams.calls import Call
from headrace.scheduler.upstreams.openai.upstream import OpenAiUpstream
from headrace.scheduler.upstreams.triton import wire

logger = logging.getLogger(__name__)

_PERIOD_S = 0.2
_DOUBT = 12


class Watchdog:
    """Silence alone proves nothing, since a long answer may not stream. After half of the stall
    timeout a silent model is probed, and it has stalled if the other half passes in silence too."""

    def __init__(self, fleet: Fleet, stall_timeout_s: Callable[[], float]) -> None:
        self._fleet = fleet
        self._stall_timeout_s = stall_timeout_s
        self._probed: set[ModelLoad] = set()

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as probes:
            while True:
                await asyncio.sleep(_PERIOD_S)
                now_s, patience_s = time.monotonic(), self._stall_timeout_s() / 2
                for replica in self._fleet.replicas.values():
                    for host in replica.models.values() if replica.up else ():
                        load, health = host.load, host.load.health
                        silent = load.requests and now_s - health.progress_s > patience_s
                        due = health.ejected and now_s >= health.probe_at_s
                        if (
                            (silent or due)
                            and load not in self._probed
                            and now_s >= health.resting_until_s
                        ):
                            self._probed.add(load)
                            probes.create_task(self._examine(host, patience_s))

    async def _examine(self, host: HostedModel, patience_s: float) -> None:
        health, asked_s = host.load.health, time.monotonic()
        answered = await _answers(host, patience_s)
        self._probed.discard(host.load)
        where, now_s = (host.name, host.replica.spec.name), time.monotonic()
        if answered:
            was_ejected = health.ejected
            health.restore(now_s)
            if was_ejected:
                logger.info("%s on %s is back", *where)
                self._fleet.on_change()
        elif health.progress_s < asked_s:
            if not health.ejected:
                logger.warning("%s on %s is ejected: it has stalled", *where)
            health.eject(now_s)
            self._fleet.on_change()
            if now_s - health.progress_s >= self._silence_allowed_s(host):
                host.replica.abandon_calls("the replica has stalled", host.name)

    def _silence_allowed_s(self, host: HostedModel) -> float:
        """Before its requests are taken away. That is cheap only if they have somewhere to go, and
        sure only for an engine that batches: any other may keep a probe behind one long answer."""
        hosts = self._fleet.directory.hosts.values()
        has_peers = any(host in each and len(each) > 1 for each in hosts)
        return self._stall_timeout_s() * (1 if host.takes_tokens and has_peers else _DOUBT)


async def _answers(host: HostedModel, patience_s: float) -> bool:
    """A model whose inputs we cannot make up gets the benefit of the doubt."""
    if (call := _probe(host, time.monotonic() + 2 * patience_s)) is None:
        return True
    try:
        async with asyncio.timeout(patience_s):
            await call.read()
    except TimeoutError:
        return False
    except RequestError as error:
        return classify(error) in (Fault.CLIENT, Fault.BUSY)
    finally:
        call.abandon()
    return True


def _probe(host: HostedModel, deadline_s: float) -> Call[object] | None:
    upstream = host.replica.upstream
    if isinstance(upstream, OpenAiUpstream):
        body = {
            "model": host.name,
            "messages": [{"role": "user", "content": "Hi"}],
            "max_tokens": 1,
        }
        return upstream.post("chat/completions", body, deadline_s)
    if host.takes_tokens:
        return upstream.tokens(host.name, TokenRequest([0], max_tokens=1), deadline_s)
    if [each.name for each in host.config.input] == ["text_input"]:
        request = wire.new_request(host.name, [write_texts(["Hi"])])
        return upstream.stream(request.SerializeToString(), deadline_s)
    return None
