"""Keeping a stateful sequence on one replica."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

from headrace.core.errors import Code, RequestError
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.fleet.replica import HostedModel
from headrace.scheduler.placement.queue import PoolQueue
from headrace.scheduler.policy.jobs import Job

_MAX_SEQUENCES = 100_000


class Affinity:
    """A sequence starts on the replica that its key hashes to, so that other gateways agree.

    It is then remembered, so that it stays there when more replicas come up.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._replicas: OrderedDict[bytes, str] = OrderedDict()

    def host(self, key: bytes, queue: PoolQueue, job: Job, *, starts: bool) -> HostedModel:
        if starts or key not in self._replicas:
            if not (loads := queue.router.candidates(job)):
                raise RequestError(Code.UNAVAILABLE, f"no replica that holds {queue.name} is up")
            self._replicas[key] = _hashed(key, [queue.hosts[each] for each in loads])
        self._replicas.move_to_end(key)
        if len(self._replicas) > _MAX_SEQUENCES:
            self._replicas.popitem(last=False)
        for host in self._fleet.directory.last_seen.get(queue.name, ()):
            is_able = host.replica.up and job.needs <= host.load.offers
            if host.replica.spec.name == self._replicas[key] and is_able:
                return host
        message = "the replica that holds this sequence is down; start the sequence again"
        raise RequestError(Code.UNAVAILABLE, message)


def _hashed(key: bytes, hosts: Sequence[HostedModel]) -> str:
    """Rendezvous hashing: losing a replica moves only its own sequences."""
    names = (host.replica.spec.name for host in hosts)
    return max(names, key=lambda name: hashlib.blake2b(key + name.encode()).digest())
