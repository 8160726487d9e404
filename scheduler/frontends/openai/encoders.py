"""The routes of embedders. A model on OpenAI-compatible servers gets the body as it came."""

from typing import Any

from headrace.core.errors import InvalidRequest
from headrace.scheduler.frontends.exchange import Endpoint, Exchange
from headrace.scheduler.frontends.openai.embeddings import PostedEmbeddings
from headrace.scheduler.frontends.service import Service
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.operation import Operation
from headrace.scheduler.pipeline.operations.openai import OpenAiOperation
from headrace.scheduler.pipeline.outcome import Outcome
from headrace.scheduler.pipeline.serve import Pipeline
from headrace.scheduler.upstreams.openai.requests import OpenAiRequest


class EncoderApi:
    def __init__(self, service: Service) -> None:
        self._pipeline = service.pipeline

    def routes(self) -> dict[str, Endpoint]:
        return {"POST /v1/embeddings": Endpoint(self._post, is_inference=True)}

    def _post(self, exchange: Exchange) -> None:
        body, caller, pipeline = exchange.json(), exchange.caller, self._pipeline
        if not isinstance(name := body.get("model"), str):
            raise InvalidRequest("model is required")
        if not caller.session:
            caller.session = str(body.get("user") or "")
        if pipeline.catalog.is_openai(name):
            request = OpenAiRequest(exchange.path.removeprefix("/v1/"), body)
            exchange.serve(name, _Relayed(pipeline, caller, request))
        else:
            exchange.serve(name, PostedEmbeddings(pipeline, caller, body))


class _Relayed:
    def __init__(self, pipeline: Pipeline, caller: Caller, request: OpenAiRequest) -> None:
        self._pipeline = pipeline
        self._caller = caller
        self._request = request
        self._parts: list[bytes] = []

    def read(self) -> Operation[Any]:
        return OpenAiOperation(self._pipeline, self._caller, self._request, self._caller.size)

    def events(self, pieces: list[bytes]) -> bytes:
        raise AssertionError("an encoder's answer does not stream")

    def keep(self, pieces: list[bytes]) -> None:
        self._parts += pieces

    def whole(self, outcome: Outcome) -> list[bytes]:
        return self._parts
