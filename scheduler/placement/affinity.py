"""Keeping a stateful sequence on one replica, and its requests in order."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from headrace.core.errors import Code, RequestError
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.fleet.replica import HostedModel
from headrace.scheduler.placement.queue import Line
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.wire import Message

_MAX_SEQUENCES = 100_000


@dataclass(slots=True)
class _Sequence:
    replica: str | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


def sequence_key(request: Message) -> bytes | None:
    """None for a request outside any sequence, which Triton also spells as id 0 or ""."""
    if "sequence_id" not in request.parameters:
        return None
    given = request.parameters["sequence_id"]
    sequence_id = given.string_param or given.int64_param or given.uint64_param
    named = repr((request.model_name, sequence_id)).encode()
    return hashlib.blake2b(named, digest_size=16).digest() if sequence_id else None


class Sequences:
    """A sequence starts on the replica that its id hashes to, so other gateways agree.

    It is then remembered, so that it stays there when more replicas come up.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._recent: OrderedDict[bytes, _Sequence] = OrderedDict()

    @asynccontextmanager
    async def turn(self, key: bytes, request: Message, line: Line) -> AsyncIterator[HostedModel]:
        """Each request has its own upstream call, so only taking turns keeps them in order."""
        sequence = self._recent.setdefault(key, _Sequence())
        self._recent.move_to_end(key)
        if len(self._recent) > _MAX_SEQUENCES:
            self._recent.popitem(last=False)
        async with sequence.turn:
            hosts = self._fleet.hosts(request.model_name, request.model_version)
            starts = sequence.replica is None or wire.flag(request, "sequence_start")
            if starts and line.holders():
                sequence.replica = _hashed(key, line.holders()).replica.spec.name
            host = next(
                (each for each in hosts if each.replica.spec.name == sequence.replica), None
            )
            if host is None:
                message = "the replica that holds this sequence is down; start the sequence again"
                raise RequestError(Code.UNAVAILABLE, message)
            yield host


def _hashed(key: bytes, hosts: Sequence[HostedModel]) -> HostedModel:
    """Rendezvous hashing: losing a replica moves only its own sequences."""
    return max(
        hosts, key=lambda host: hashlib.blake2b(key + host.replica.spec.name.encode()).digest()
    )
