"""One OpenAI-compatible server. Every failure leaves here as a RequestError."""

import asyncio
import email.utils
import json
import os
import re
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from headrace.core.config.pools import ClientTls, OpenAiServer
from headrace.core.contracts.model_config import ModelConfig, declare
from headrace.core.errors import Code, ConfigError, InvalidRequest, Overloaded, RequestError
from headrace.scheduler.policy.health import Lost
from headrace.scheduler.transport.http_client import Exchange, HttpClient
from headrace.scheduler.transport.sse import EventParser
from headrace.scheduler.transport.tls import client_context

PLATFORM = "openai"
DONE = b"[DONE]"

Json = dict[str, Any]

_QUERY_TIMEOUT_S = 5
_MAX_BODY_BYTES = 256 << 20
_MAX_ERROR_BYTES = 4096
_MAX_RETRY_AFTER_S = 3600
_QUOTED_CHARS = 24
_FINISHED = re.compile(rb'"finish_reason"\s*:\s*"')


def read_key(server: OpenAiServer) -> str | None:
    if server.key_env:
        if not (key := os.environ.get(server.key_env, "").strip()):
            raise ConfigError(f"key_env names {server.key_env}, which is not set")
    elif server.key_file:
        try:
            key = Path(server.key_file).read_text("utf-8-sig").strip()
        except (OSError, ValueError):
            raise ConfigError(f"cannot read the key_file {server.key_file}") from None
    else:
        return None
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(
            f"the key in {server.key_env or server.key_file} must be one line of ASCII"
        )
    return key


class OpenAiUpstream:
    def __init__(self, server: OpenAiServer, tls: ClientTls | None) -> None:
        self._server = server
        headers = {"Content-Type": "application/json"}
        if key := read_key(server):
            headers["Authorization"] = f"Bearer {key}"
        self._client = HttpClient(server.url, headers, client_context(tls) if tls else None)

    async def close(self, grace_s: float | None = None) -> None:
        self._client.close()

    def post(self, path: str, body: Json, deadline_s: float) -> "OpenAiCall":
        return OpenAiCall(self._client, path, body, deadline_s)

    async def ready_versions(self) -> dict[str, frozenset[str]]:
        """A server whose model is named is not asked: vendors limit such calls, or lack them."""
        names = [self._server.model] if self._server.model else await self._listed_models()
        return dict.fromkeys(names, frozenset("1"))

    async def config(self, model: str, version: str = "") -> ModelConfig:
        config = declare(model, (), (), streams=True)
        config.platform = PLATFORM
        return config

    async def _listed_models(self) -> list[str]:
        try:
            async with asyncio.timeout(_QUERY_TIMEOUT_S):
                with closing(await self._client.request("GET", "models")) as reply:
                    if reply.status != 200:
                        raise RequestError(Code.UNAVAILABLE, f"/models gave HTTP {reply.status}")
                    return [str(each["id"]) for each in json.loads(await _body(reply))["data"]]
        except TimeoutError:
            raise Lost("the replica is unreachable", reached=False) from None
        except (ValueError, KeyError, TypeError):
            raise RequestError(Code.UNAVAILABLE, "/models gave no list of models") from None


class OpenAiCall:
    """Gives the data of the events that have arrived, or the one body of a whole answer."""

    def __init__(self, client: HttpClient, path: str, body: Json, deadline_s: float) -> None:
        self.tokens = 0
        self.streams = bool(body.get("stream"))
        self._client = client
        self._path = path
        self._body = body
        self._response: Exchange | None = None
        self._events = EventParser()
        self._finished = self._whole = False
        self._reader: asyncio.Task[Any] | None = None
        self._failure: RequestError | None = None
        self._timer = asyncio.get_running_loop().call_later(
            deadline_s - time.monotonic(), self._expire
        )

    def abandon(self, reason: str = "") -> None:
        if self._whole:
            self._timer.cancel()
        else:
            self._end(Lost(reason or "the call was ended"))

    async def read(self) -> list[bytes] | None:
        if self._whole:
            return None
        if self._failure:
            raise self._failure
        self._reader = reader = asyncio.current_task()
        assert reader
        try:
            return await self._read(self._response or await self._open())
        except asyncio.CancelledError:
            if self._failure and reader.uncancel() == 0:
                raise self._failure from None
            raise
        finally:
            self._reader = None

    def _expire(self) -> None:
        self._end(RequestError(Code.DEADLINE_EXCEEDED, "the deadline has passed"))

    def _end(self, failure: RequestError) -> None:
        self._timer.cancel()
        if self._failure is None:
            self._failure = failure
            if self._reader:
                self._reader.cancel()
            if self._response:
                self._response.close()

    async def _open(self) -> Exchange:
        try:
            sent = to_json(self._body)
        except ValueError:
            raise InvalidRequest("the request holds text that is not valid Unicode") from None
        self._response = reply = await self._client.request("POST", self._path, sent)
        if reply.status != 200:
            raise self._refusal(reply, (await reply.read())[:_MAX_ERROR_BYTES])
        return reply

    async def _read(self, reply: Exchange) -> list[bytes] | None:
        if not self.streams:
            body = await _body(reply)
            self._whole = True
            return [body]
        while chunk := await reply.read():
            if events := [each for each in self._events.feed(chunk) if self._passes(each)]:
                self.tokens += len(events)
                return events
        if not self._finished:
            raise Lost("the replica ended the answer before it was whole")
        self._whole = True
        return None

    def _passes(self, event: bytes) -> bool:
        if event == DONE:
            self._finished = True
            return False
        if b'"error"' in event and parse_object(event).get("error"):
            raise RequestError(Code.INTERNAL, "the upstream failed in mid-answer")
        self._finished = self._finished or bool(_FINISHED.search(event))
        return True

    def _refusal(self, reply: Exchange, body: bytes) -> RequestError:
        if reply.status in (429, 503):
            wait_s = retry_after_s(
                reply.headers.get(b"retry-after", b"").decode("latin-1"), time.time()
            )
            busy = RequestError(Code.RESOURCE_EXHAUSTED, "the upstream is busy")
            return busy if wait_s is None else Overloaded(str(busy), wait_s)
        if reply.status in (404, 405):
            return RequestError(Code.UNIMPLEMENTED, "the upstream has no such route or model")
        if reply.status not in (400, 413, 422):  # a 401 is about our key, and may quote it
            return RequestError(Code.INTERNAL, f"the upstream gave HTTP {reply.status}")
        message = ""
        with suppress(ValueError, KeyError, TypeError):
            given = json.loads(body)
            message = str(
                (given.get("error") or given)["message"] if isinstance(given, dict) else ""
            )
        escaped, sent = json.dumps(message), json.dumps(self._body)
        pieces = (
            escaped[at : at + _QUOTED_CHARS] for at in range(0, len(escaped) - _QUOTED_CHARS, 4)
        )
        if not message or any(piece in sent for piece in pieces):  # it quotes the prompt
            message = f"the upstream refused the request with HTTP {reply.status}"
        return RequestError(Code.INVALID_ARGUMENT, message)


async def _body(reply: Exchange) -> bytes:
    body = bytearray()
    while chunk := await reply.read():
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            raise RequestError(Code.INTERNAL, "the upstream's answer is over 256 MB")
    return bytes(body)


def parse_object(data: bytes) -> Json:
    with suppress(ValueError):
        if isinstance(parsed := from_json(data), dict):
            return parsed
    raise RequestError(Code.INTERNAL, "the upstream's answer is not a JSON object")


def retry_after_s(header: str, now_s: float) -> float | None:
    """It is either whole seconds or an HTTP date."""
    if (header := header.strip()).isdecimal():
        return min(float(header), _MAX_RETRY_AFTER_S)
    try:
        wait_s = email.utils.parsedate_to_datetime(header).timestamp() - now_s
    except ValueError:
        return None
    return min(max(0.0, wait_s), _MAX_RETRY_AFTER_S)
