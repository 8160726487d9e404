"""As much of an HTTP/1.1 client as calling one API takes.

aiohttp's client would cost more CPU than all the rest of a request's way through the gateway.
This one follows no redirect, keeps no cookie and asks for no compression.
"""

import asyncio
import ssl
import time
from collections import deque
from collections.abc import Mapping
from typing import cast

import httptools
from yarl import URL

from headrace.scheduler.policy.health import Lost

_CONNECT_TIMEOUT_S = 5.0
_IDLE_S = 30.0
_MAX_HEAD_BYTES = 64 << 10
_MAX_UNREAD_BYTES = 256 << 10


class Exchange:
    """One request, and its response as it arrives."""

    __slots__ = (
        "_chunks",
        "_connection",
        "_unread",
        "_waiter",
        "ended",
        "headers",
        "status",
        "whole",
    )

    def __init__(self, connection: "_Connection") -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        """Their names are in lower case."""
        self.whole = self.ended = False
        self._connection = connection
        self._chunks: list[bytes] = []
        self._unread = 0
        self._waiter: asyncio.Future[None] | None = None

    async def read(self) -> bytes:
        """What has arrived of the body. It is empty at the end."""
        while not (self._chunks or self.ended):
            await self.news()
        if not (self._chunks or self.whole):
            raise Lost("the replica is unreachable")
        if self._unread > _MAX_UNREAD_BYTES and not self.ended:
            self._connection.transport.resume_reading()
        data, self._chunks, self._unread = b"".join(self._chunks), [], 0
        return data

    def close(self) -> None:
        """Closing the connection is how a server is told to stop."""
        if not self.ended:
            self._connection.transport.abort()

    def news(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def add(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._unread += len(chunk)

    def wake(self) -> None:
        if self._unread > _MAX_UNREAD_BYTES and not self.ended:
            self._connection.transport.pause_reading()
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class _Connection(asyncio.Protocol):
    def __init__(self, idle: deque["_Connection"]) -> None:
        self.idle_since_s = 0.0
        self._idle = idle
        self._parser = httptools.HttpResponseParser(self)
        self._exchange: Exchange | None = None
        self._head_bytes = 0

    def send(self, request: bytes) -> Exchange:
        self._exchange, self._head_bytes = Exchange(self), 0
        self.transport.write(request)
        return self._exchange

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if (exchange := self._exchange) is None:
            self.transport.abort()
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.transport.abort()
        if not exchange.status:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.transport.abort()
        exchange.wake()

    def connection_lost(self, error: Exception | None) -> None:
        if exchange := self._exchange:
            is_framed = exchange.headers.keys() & {b"content-length", b"transfer-encoding"}
            exchange.ended, exchange.whole = (
                True,
                bool(exchange.status and not (is_framed or error)),
            )
            exchange.wake()

    def on_header(self, name: bytes, value: bytes) -> None:
        assert self._exchange
        self._exchange.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self._exchange
        if (status := self._parser.get_status_code()) >= 200:
            self._exchange.status = status

    def on_body(self, body: bytes) -> None:
        assert self._exchange
        self._exchange.add(body)

    def on_message_complete(self) -> None:
        if (exchange := self._exchange) and exchange.status:
            exchange.ended = exchange.whole = True
            self._exchange, self.idle_since_s = None, time.monotonic()
            if self._parser.should_keep_alive():
                self._idle.append(self)
            else:
                self.transport.close()


class HttpClient:
    def __init__(self, url: str, headers: Mapping[str, str], tls: ssl.SSLContext | None) -> None:
        self._url = base = URL(url.rstrip("/"))
        self._tls = (tls or ssl.create_default_context()) if base.scheme == "https" else None
        self._prefix = base.raw_path.rstrip("/")
        fixed = {"Host": base.raw_authority, "User-Agent": "headrace", "Accept": "*/*", **headers}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in fixed.items())
        self._idle: deque[_Connection] = deque()

    async def request(self, method: str, path: str, body: bytes = b"") -> Exchange:
        """Gives it once its status has come. The caller closes it."""
        line = f"{method} {self._prefix}/{path} HTTP/1.1\r\n"
        request = f"{line}{self._headers}Content-Length: {len(body)}\r\n\r\n".encode() + body
        kept = self._kept()
        # The server may have closed a kept connection just as we wrote to it.
        for connection in (kept, None) if kept else (None,):
            exchange = (connection or await self._connect(reached=bool(kept))).send(request)
            try:
                while not (exchange.status or exchange.ended):
                    await exchange.news()
            except asyncio.CancelledError:
                exchange.close()
                raise
            if exchange.status:
                return exchange
        raise Lost("the replica is unreachable")

    def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.close()

    def _kept(self) -> _Connection | None:
        idle, oldest_s = self._idle, time.monotonic() - _IDLE_S
        while idle and idle[0].idle_since_s < oldest_s:
            idle.popleft().transport.close()
        while idle:
            if not (connection := idle.pop()).transport.is_closing():
                return connection
        return None

    async def _connect(self, *, reached: bool) -> _Connection:
        loop, url = asyncio.get_running_loop(), self._url
        assert url.raw_host and url.port
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                _, connection = await loop.create_connection(
                    lambda: _Connection(self._idle), url.raw_host, url.port, ssl=self._tls
                )
        except OSError:
            raise Lost("the replica is unreachable", reached=reached) from None
        return connection
