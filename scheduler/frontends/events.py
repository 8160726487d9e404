"""Sending one request's answer over HTTP, as server-sent events."""

import asyncio
import json
import time
from collections.abc import Callable
from typing import Any, Protocol

from aiohttp import web

from headrace.core.errors import RequestError
from headrace.scheduler.frontends.exchange import Json, error_body, finish_head
from headrace.scheduler.frontends.service import Service
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.operation import Operation
from headrace.scheduler.pipeline.outcome import Outcome
from headrace.scheduler.transport import sse
from headrace.scheduler.transport.outbox import Outbox

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


class Streamed(Protocol):
    """A request, as its front end reads it and writes its answer."""

    def read(self) -> Operation[Any]: ...

    def events(self, pieces: list[Any]) -> list[bytes]: ...


def json_event(data: Json) -> bytes:
    return sse.event(json.dumps(data, separators=(",", ":")).encode())


async def send_events(
    service: Service,
    request: web.Request,
    caller: Caller,
    name: str,
    streamed: Streamed,
    last_event: bytes = b"",
) -> web.StreamResponse:
    """The headers wait for the first event, so that an early failure still gets its status."""
    response, outbox = web.StreamResponse(headers=_HEADERS), Outbox()
    listener = _Listener(outbox, streamed.events, last_event)
    scope = service.pipeline.serve(name, caller, streamed.read, listener)
    outbox.add_source(scope)
    # A client that never reads again must not hold its connection for ever.
    left_s = caller.deadline_s - time.monotonic() + 1
    timer = asyncio.get_running_loop().call_later(left_s, _hang_up, request)
    try:
        events = await outbox.take()
        if outbox.error and not events:
            raise outbox.error
        finish_head(service, request, response, caller.request_id)
        await response.prepare(request)
        while events:
            await response.write(b"".join(events))
            events = await outbox.take()
        if outbox.error:
            await response.write(json_event(error_body(request, outbox.error)))
    except ConnectionError:
        pass  # the client has left
    finally:
        timer.cancel()
        if scope.is_open:
            scope.cancel()
    return response


class _Listener:
    __slots__ = ("_events", "_last_event", "_outbox")

    def __init__(
        self, outbox: Outbox, events: Callable[[list[Any]], list[bytes]], last_event: bytes
    ) -> None:
        self._outbox = outbox
        self._events = events
        self._last_event = last_event

    def send(self, pieces: list[Any]) -> None:
        self._outbox.put(self._events(pieces))

    def end(self, outcome: Outcome) -> None:
        error: RequestError | None = outcome.error
        if self._last_event and not error:
            self._outbox.put([self._last_event])
        self._outbox.close(error)


def _hang_up(request: web.Request) -> None:
    if request.transport:
        request.transport.abort()
