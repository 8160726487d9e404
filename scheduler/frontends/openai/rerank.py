"""The rerank route, which takes what the clients of Cohere, Jina and vLLM send."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from headrace.core.contracts.encoders import MAX_TEXTS, Options
from headrace.core.contracts.rerankers import RerankRequest
from headrace.core.errors import InvalidRequest
from headrace.scheduler.frontends.exchange import Json, write_json
from headrace.scheduler.frontends.openai.embeddings import Count, EncoderBody, write_usage
from headrace.scheduler.frontends.openai.requests import read_body
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.operations.reranking import RerankOperation, Scored
from headrace.scheduler.pipeline.outcome import Outcome


class _Document(BaseModel):
    """Cohere ranks by `text`, and hands the other fields back."""

    model_config = ConfigDict(strict=True)

    text: str
    image: None = None

    @model_validator(mode="before")
    @classmethod
    def _text_stands_for_itself(cls, given: Any) -> Any:
        if not isinstance(given, str | dict):
            raise ValueError("a document is a string, or an object with `text`")
        return {"text": given} if isinstance(given, str) else given


class _Body(EncoderBody):
    query: str
    documents: Annotated[list[_Document], Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)]
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = False
    # Cohere's
    max_tokens_per_doc: Count | None = None
    max_chunks_per_doc: Literal[1] = 1
    rank_fields: Annotated[list[Literal["text"]], Field(max_length=1)] = []
    # Jina's
    truncation: bool | None = None
    # vLLM's
    use_activation: Literal[True] = True


class Reranking:
    """Reads a body, and writes its answer."""

    def __init__(self, caller: Caller, body: Json, *, truncates: bool) -> None:
        given = read_body(_Body, body)
        if {given.truncate, given.truncation} == {True, False}:
            raise InvalidRequest("truncate and truncation disagree; give one")
        options = Options(
            truncate=given.truncation if given.truncate is None else given.truncate,
            truncate_prompt_tokens=given.truncate_prompt_tokens,
            prompt_name=given.prompt_name,
            max_tokens_per_doc=given.max_tokens_per_doc,
        )
        texts = [each.text for each in given.documents]
        self._request = RerankRequest(given.query, texts, given.top_n, options)
        self._head = {"id": f"rerank-{caller.request_id}", "model": body["model"]}
        self._documents = body["documents"] if given.return_documents else None
        self.operation = RerankOperation(caller, body["model"], self._request, truncates=truncates)

    def keep(self, pieces: list[Scored]) -> None:
        for scored in pieces:
            self._scores = scored.scores

    def whole(self, outcome: Outcome) -> list[bytes]:
        results = list(map(self._result, self._request.best(self._scores)))
        return [write_json(self._head | {"results": results, "usage": write_usage(outcome)})]

    def _result(self, index: int) -> dict[str, Any]:
        result: dict[str, Any] = {"index": index, "relevance_score": self._scores[index]}
        if self._documents:
            document = self._documents[index]
            result["document"] = {"text": document} if isinstance(document, str) else document
        return result
