"""What the hub and a worker say to each other, over a socket pair that only they hold."""

import asyncio
import pickle
import socket
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

from prometheus_client.core import Metric

from headrace.core.config.schema import Config
from headrace.scheduler.access.keys import KeyFile
from headrace.scheduler.fleet.replica import ReplicaSpec
from headrace.scheduler.policy.load import Scrape

TICK_S = 0.05

Place = tuple[str, str]
"""A replica's name, and its own name for a model."""


@dataclass(slots=True)
class Configure:
    config: Config
    keys: KeyFile | None
    text_sources: tuple[Config, str | None]


@dataclass(slots=True)
class ReplicaState:
    spec: ReplicaSpec
    problem: str | None
    draining: bool
    generation: int


@dataclass(slots=True)
class News:
    """From the hub, at every tick."""

    requests: Counter[Place]
    prefill_tokens: Counter[str]
    """Both are the other workers'."""
    reports: dict[str, Scrape | None]
    replicas: list[ReplicaState] | None = None
    """Only when they have changed."""
    expected: Counter[str] = field(default_factory=Counter)
    placed: Counter[Place] | None = None


@dataclass(slots=True)
class Load:
    """From a worker, at every tick."""

    requests: Counter[Place] = field(default_factory=Counter)
    prefill_tokens: Counter[str] = field(default_factory=Counter)
    newly_placed: Counter[Place] = field(default_factory=Counter)
    ejected: set[Place] = field(default_factory=set)


@dataclass(slots=True)
class Collected:
    families: list[Metric]


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=end))

    @property
    def unsent_bytes(self) -> int:
        return 0 if self._writer.is_closing() else self._writer.transport.get_write_buffer_size()

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(4) + data)

    async def receive(self) -> Any:
        """None once the other process has gone."""
        try:
            size = int.from_bytes(await self._reader.readexactly(4))
            return pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    def close(self) -> None:
        self._writer.close()
