"""One OpenAI-compatible server. Every failure leaves here as a RequestError."""

import asyncio
import email.utils
import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp

from headrace.core.config.schema import ClientTls, OpenAiServer
from headrace.core.contracts.model_config import ModelConfig, declare
from headrace.core.errors import Code, ConfigError, Overloaded, RequestError
from headrace.scheduler.policy.health import Lost
from headrace.scheduler.tls import client_context
from headrace.scheduler.upstreams.sse import EventParser

PLATFORM = "openai"
DONE = b"[DONE]"

Json = dict[str, Any]

_QUERY_TIMEOUT = aiohttp.ClientTimeout(total=5)
_NO_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=5)
_MAX_BODY_BYTES = 256 << 20
_MAX_ERROR_BYTES = 4096
_MAX_RETRY_AFTER_S = 3600
_QUOTED_CHARS = 24
_FINISHED = re.compile(rb'"finish_reason"\s*:\s*"')


def read_key(server: OpenAiServer) -> str | None:
    if server.key_env:
        if not (key := os.environ.get(server.key_env, "").strip()):
            raise ConfigError(f"key_env names {server.key_env}, which is not set")
        return key
    try:
        return Path(server.key_file).read_text("utf-8-sig").strip() if server.key_file else None
    except (OSError, ValueError):
        raise ConfigError(f"cannot read the key_file {server.key_file}") from None


class OpenAiUpstream:
    def __init__(self, server: OpenAiServer, tls: ClientTls | None) -> None:
        self._server = server
        self._url = server.url.rstrip("/")
        key = read_key(server)
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=client_context(tls) if tls else True),
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {key}"} if key else {}),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=_NO_TIMEOUT,
        )

    async def close(self, grace_s: float | None = None) -> None:
        await self.session.close()

    def post(self, path: str, body: Json, deadline_s: float) -> "OpenAiCall":
        return OpenAiCall(self.session, f"{self._url}/{path}", body, deadline_s)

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
            url = f"{self._url}/models"
            async with self.session.get(
                url, timeout=_QUERY_TIMEOUT, allow_redirects=False
            ) as reply:
                if reply.status != 200:
                    raise RequestError(Code.UNAVAILABLE, f"/models gave HTTP {reply.status}")
                return [str(each["id"]) for each in json.loads(await reply.read())["data"]]
        except (aiohttp.ClientError, TimeoutError):
            raise Lost("the replica is unreachable", reached=False) from None
        except (ValueError, KeyError, TypeError):
            raise RequestError(Code.UNAVAILABLE, "/models gave no list of models") from None


class OpenAiCall:
    """Gives the data of the events that have arrived, or the one body of a whole answer."""

    def __init__(
        self, session: aiohttp.ClientSession, url: str, body: Json, deadline_s: float
    ) -> None:
        self.tokens = 0
        self.streams = bool(body.get("stream"))
        self._session = session
        self._url = url
        self._sent = json.dumps(body, separators=(",", ":"))
        self._response: aiohttp.ClientResponse | None = None
        self._events = EventParser()
        self._finished = self._whole = False
        self._reader: asyncio.Task[Any] | None = None
        self._failure: RequestError | None = None
        late = RequestError(Code.DEADLINE_EXCEEDED, "the deadline has passed")
        self._timer = asyncio.get_running_loop().call_later(
            deadline_s - time.monotonic(), self._end, late
        )

    def abandon(self, reason: str = "") -> None:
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
        except aiohttp.ClientError as error:
            reached = not isinstance(
                error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
            )
            raise Lost("the replica is unreachable", reached=reached) from None
        finally:
            self._reader = None

    def _end(self, failure: RequestError) -> None:
        self._timer.cancel()
        if self._failure is None:
            self._failure = failure
            if self._reader:
                self._reader.cancel()
            if self._response:
                self._response.release()  # which closes it, unless it was read to its end

    async def _open(self) -> aiohttp.ClientResponse:
        self._response = reply = await self._session.post(
            self._url, data=self._sent.encode(), allow_redirects=False
        )
        if reply.status != 200:
            raise self._refusal(reply, await reply.content.read(_MAX_ERROR_BYTES))
        return reply

    async def _read(self, reply: aiohttp.ClientResponse) -> list[bytes] | None:
        if not self.streams:
            body = bytearray()
            while chunk := await reply.content.readany():
                body += chunk
                if len(body) > _MAX_BODY_BYTES:
                    raise RequestError(Code.INTERNAL, "the upstream's answer is over 256 MB")
            self._whole = True
            return [bytes(body)]
        while chunk := await reply.content.readany():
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

    def _refusal(self, reply: aiohttp.ClientResponse, body: bytes) -> RequestError:
        if reply.status in (429, 503):
            wait_s = retry_after_s(reply.headers.get("Retry-After", ""), time.time())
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
        escaped = json.dumps(message)
        pieces = (
            escaped[at : at + _QUOTED_CHARS] for at in range(0, len(escaped) - _QUOTED_CHARS, 4)
        )
        if not message or any(piece in self._sent for piece in pieces):  # it quotes the prompt
            message = f"the upstream refused the request with HTTP {reply.status}"
        return RequestError(Code.INVALID_ARGUMENT, message)


def parse_object(data: bytes) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(data), dict):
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
