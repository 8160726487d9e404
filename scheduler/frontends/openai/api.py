"""The OpenAI API's routes."""

from typing import Any

from headrace.core.errors import InvalidRequest, quote
from headrace.scheduler.frontends.exchange import Endpoint, Exchange, json_event, read_all
from headrace.scheduler.frontends.openai.encoders import EncoderApi
from headrace.scheduler.frontends.openai.requests import read_chat, read_completion
from headrace.scheduler.frontends.openai.responses import TextShape, described
from headrace.scheduler.frontends.service import Service
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.operation import Operation
from headrace.scheduler.pipeline.operations.openai import OpenAiOperation
from headrace.scheduler.pipeline.operations.text import TextOperation
from headrace.scheduler.pipeline.outcome import Outcome
from headrace.scheduler.pipeline.serve import Pipeline
from headrace.scheduler.transport import sse
from headrace.scheduler.upstreams.openai.calls import DONE
from headrace.scheduler.upstreams.openai.requests import COMPLETIONS, OpenAiRequest

_DONE_EVENT = sse.event(DONE)
_MAX_VALUES = 50_000  # of a body that the gateway reads itself: 10,000 messages


class OpenAiApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._pipeline = service.pipeline

    def routes(self) -> dict[str, Endpoint]:
        post = Endpoint(self._post, is_inference=True)
        return {
            "POST /v1/chat/completions": post,
            "POST /v1/completions": post,
            **EncoderApi(self._service).routes(),
            "GET /v1/models": Endpoint(self._models),
            "GET /v1/models/(?P<name>.+)": Endpoint(self._model),
        }

    def _models(self, exchange: Exchange) -> None:
        catalog = self._pipeline.catalog
        names = catalog.names(exchange.caller.grant)
        usable = [name for name in names if catalog.chats(name) or catalog.encodes(name)]
        exchange.reply({"object": "list", "data": list(map(described, usable))})

    def _model(self, exchange: Exchange) -> None:
        self._pipeline.catalog.require(name := exchange.names["name"], exchange.caller.grant)
        exchange.reply(described(name))

    def _post(self, exchange: Exchange) -> None:
        body, caller = exchange.json(), exchange.caller
        if not isinstance(name := body.get("model"), str):
            raise InvalidRequest("model is required")
        if not caller.session:
            caller.session = str(body.get("user") or body.get("safety_identifier") or "")
        asked = OpenAiRequest(exchange.path.removeprefix("/v1/"), body)
        last_event = _DONE_EVENT if body.get("stream") is True else None
        exchange.serve(name, _Posted(self._pipeline, caller, asked), last_event)


class _Posted:
    """Reads a body into an operation, and writes that operation's pieces in OpenAI's shapes."""

    __slots__ = ("_caller", "_parts", "_pipeline", "_request", "_shape")

    def __init__(self, pipeline: Pipeline, caller: Caller, request: OpenAiRequest) -> None:
        self._pipeline = pipeline
        self._caller = caller
        self._request = request
        self._parts: list[bytes] = []

    def read(self) -> Operation[Any]:
        pipeline, caller, request = self._pipeline, self._caller, self._request
        name, catalog = request.body["model"], pipeline.catalog
        self._shape: TextShape | None = None
        if catalog.is_openai(name):
            return OpenAiOperation(pipeline, caller, request, caller.size)
        request = self._request = OpenAiRequest(request.path, read_all(request.body, _MAX_VALUES))
        if not catalog.chats(name):
            raise InvalidRequest(f"{quote(name)} is not an LLM whose tokenizer the gateway has")
        if request.path == COMPLETIONS:
            asked = read_completion(request.body, has_intent=catalog.is_routed(name))
        else:
            asked = read_chat(request.body)
        operation = TextOperation(pipeline, caller, catalog.route(name), asked, request)
        self._shape = TextShape(request, caller.request_id, operation)
        return operation

    def events(self, pieces: list[Any]) -> bytes:
        if isinstance(shape := self._shape, TextShape):
            pieces = [json_event(chunk) for piece in pieces for chunk in shape.chunks(piece)]
        return b"".join(pieces)

    def keep(self, pieces: list[Any]) -> None:
        self._parts += map(self._shape.part, pieces) if self._shape else pieces

    def whole(self, outcome: Outcome) -> list[bytes]:
        return self._parts
