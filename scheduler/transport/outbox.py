"""What waits to be written to one client."""

import asyncio
from typing import Protocol

from headrace.core.errors import RequestError

_FULL_BYTES = 256 << 10


class Source(Protocol):
    def pause(self) -> None: ...

    def resume(self) -> None: ...


class Outbox:
    """Requests push messages in, and the connection's one writer takes them out in batches.

    While a client is not reading, the outbox fills up and pauses its sources.
    """

    __slots__ = ("_bytes", "_messages", "_sources", "_waiter", "error", "is_closed", "is_full")

    def __init__(self) -> None:
        self._sources: set[Source] = set()
        self.is_full = self.is_closed = False
        self.error: RequestError | None = None
        """Why it was closed, for the writer to report once the rest is written."""
        self._messages: list[bytes] = []
        self._bytes = 0
        self._waiter: asyncio.Future[None] | None = None

    def add_source(self, source: Source) -> None:
        self._sources.add(source)
        if self.is_full:
            source.pause()

    def remove_source(self, source: Source) -> None:
        self._sources.discard(source)

    def put(self, messages: list[bytes]) -> None:
        if self.is_closed:
            return
        self._messages += messages
        for each in messages:
            self._bytes += len(each)
        if self._waiter:
            self._wake()
        if self._bytes > _FULL_BYTES and not self.is_full:
            self.is_full = True
            for source in self._sources:
                source.pause()

    def close(self, error: RequestError | None = None) -> None:
        if not self.is_closed:
            self.is_closed, self.error = True, error
            self._wake()

    async def take(self) -> list[bytes]:
        """All that is waiting. It is empty only at the end."""
        while not (self._messages or self.is_closed):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        messages, self._messages, self._bytes = self._messages, [], 0
        if self.is_full:
            self.is_full = False
            for source in self._sources:
                source.resume()
        return messages

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)
