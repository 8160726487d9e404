"""The OpenAI API's routes."""

from typing import Any

from aiohttp import web

from headrace.core.errors import InvalidRequest, RequestError, quote
from headrace.core.names import CLASSIFIER
from headrace.scheduler.frontends.events import json_event, send_events
from headrace.scheduler.frontends.exchange import Handler, Json, read_json, read_labels
from headrace.scheduler.frontends.openai.requests import (
    Embedding,
    read_body,
    read_chat,
    read_completion,
)
from headrace.scheduler.frontends.openai.responses import TextShape, described, embeddings
from headrace.scheduler.frontends.service import Service
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.catalog import Catalog
from headrace.scheduler.pipeline.operation import Operation
from headrace.scheduler.pipeline.operations.encoding import EncodeOperation
from headrace.scheduler.pipeline.operations.openai import OpenAiOperation
from headrace.scheduler.pipeline.operations.text import TextOperation
from headrace.scheduler.pipeline.outcome import Outcome
from headrace.scheduler.pipeline.serve import Pipeline
from headrace.scheduler.transport import sse
from headrace.scheduler.upstreams.openai.calls import DONE, EMBEDDINGS
from headrace.scheduler.upstreams.openai.requests import COMPLETIONS, OpenAiRequest

_DONE_EVENT = sse.event(DONE)


class OpenAiApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._pipeline = service.pipeline

    def routes(self) -> dict[str, Handler]:
        return {
            "POST /v1/chat/completions": self._post,
            "POST /v1/completions": self._post,
            "POST /v1/embeddings": self._post,
            "GET /v1/models": self._models,
            "GET /v1/models/{name:.+}": self._model,
        }

    async def _models(self, _: web.Request, caller: Caller) -> web.Response:
        catalog = self._pipeline.catalog
        names = catalog.names(caller.grant)
        usable = [name for name in names if catalog.takes_text(name) or _embeds(catalog, name)]
        return web.json_response({"object": "list", "data": list(map(described, usable))})

    async def _model(self, request: web.Request, caller: Caller) -> web.Response:
        self._pipeline.catalog.require(name := request.match_info["name"], caller.grant)
        return web.json_response(described(name))

    async def _post(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        try:
            read_labels(request, caller)
            body = await read_json(request)
            if not isinstance(name := body.get("model"), str):
                raise InvalidRequest("model is required")
        except RequestError as error:
            self._pipeline.refuse("", caller, error)
            raise
        if not caller.session:
            caller.session = str(body.get("user") or body.get("safety_identifier") or "")
        asked = OpenAiRequest(request.path.removeprefix("/v1/"), body)
        posted = _Posted(self._pipeline, caller, asked, request.content.total_bytes)
        if body.get("stream") is True:
            return await send_events(self._service, request, caller, name, posted, _DONE_EVENT)
        return posted.response(*await self._pipeline.whole(name, caller, posted.read))


class _Posted:
    """Reads a body into an operation, and writes that operation's pieces in OpenAI's shapes."""

    __slots__ = ("_caller", "_encoding", "_pipeline", "_request", "_shape", "_size")

    def __init__(
        self, pipeline: Pipeline, caller: Caller, request: OpenAiRequest, size: int
    ) -> None:
        self._pipeline = pipeline
        self._caller = caller
        self._request = request
        self._size = size

    def read(self) -> Operation[Any]:
        pipeline, caller, request = self._pipeline, self._caller, self._request
        name, catalog = request.body["model"], pipeline.catalog
        self._shape: TextShape | None = None
        self._encoding: str | None = None
        if catalog.is_openai(name):
            return OpenAiOperation(pipeline, caller, request, self._size)
        if request.path == EMBEDDINGS:
            if not _embeds(catalog, name):
                raise InvalidRequest(f"{quote(name)} is not an embedder")
            given = read_body(Embedding, request.body)
            self._encoding = given.encoding_format
            return EncodeOperation(caller, name, given.texts)
        if not catalog.takes_text(name):
            raise InvalidRequest(f"{quote(name)} is not an LLM whose tokenizer the gateway has")
        if request.path == COMPLETIONS:
            asked = read_completion(request.body, has_intent=catalog.is_routed(name))
        else:
            asked = read_chat(request.body)
        self._shape = TextShape(request, caller.request_id)
        return TextOperation(pipeline, caller, catalog.route(name), asked, request)

    def events(self, pieces: list[Any]) -> list[bytes]:
        if self._shape is None:
            return list(map(sse.event, pieces))
        return [json_event(chunk) for piece in pieces for chunk in self._shape.chunks(piece)]

    def response(self, pieces: list[Any], outcome: Outcome) -> web.Response:
        answer: Json
        if self._shape:
            answer = self._shape.whole(pieces[0])
        elif self._encoding:
            assert outcome.usage
            answer = embeddings(self._request.body["model"], pieces, self._encoding, outcome.usage)
        else:
            return web.Response(body=pieces[0], content_type="application/json")
        return web.json_response(answer)


def _embeds(catalog: Catalog, name: str) -> bool:
    return name in catalog.encoders and name != CLASSIFIER
