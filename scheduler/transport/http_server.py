"""Serving an aiohttp application on a socket."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

_STOP_GRACE_S = 1.0
_FIRST_REQUEST_S = 10.0
_BACKLOG = 4096


@dataclass(frozen=True, slots=True)
class HttpServer:
    _listening: asyncio.Server
    _handlers: web.Server

    def stop_listening(self) -> None:
        self._listening.close()

    @property
    def has_unsent_bytes(self) -> bool:
        transports = (each.transport for each in self._handlers.connections)
        return any(each.get_write_buffer_size() for each in transports if each)


@asynccontextmanager
async def serving(
    app: web.Application, listener: socket.socket, idle_s: float, tls: ssl.SSLContext | None = None
) -> AsyncIterator[HttpServer]:
    runner = web.AppRunner(
        app,
        access_log=None,
        shutdown_timeout=_STOP_GRACE_S,
        keepalive_timeout=idle_s,
        handler_cancellation=True,
    )
    await runner.setup()
    loop, handlers = asyncio.get_running_loop(), runner.server
    assert handlers

    def connect() -> web.RequestHandler:
        """aiohttp times only the silence after a request, not that before the first."""
        handler = handlers()
        loop.call_later(min(idle_s, _FIRST_REQUEST_S), _close_if_unused, handler)
        return handler

    server = await loop.create_server(connect, sock=listener, ssl=tls, backlog=_BACKLOG)
    try:
        yield HttpServer(server, handlers)
    finally:
        server.close()
        await runner.cleanup()


def _close_if_unused(handler: web.RequestHandler) -> None:
    if not handler._request_count:
        handler.force_close()
