"""OpenAI's embeddings route."""

import base64
import struct
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from headrace.core.contracts.encoders import MAX_BATCH_SIZE
from headrace.core.errors import InvalidRequest, quote
from headrace.scheduler.frontends.exchange import Json, read_all, write_json
from headrace.scheduler.frontends.openai.requests import read_body
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.operation import Operation
from headrace.scheduler.pipeline.operations.encoding import EncodeOperation, Outputs
from headrace.scheduler.pipeline.outcome import Outcome
from headrace.scheduler.pipeline.serve import Pipeline

_MAX_TEXTS = 32 * MAX_BATCH_SIZE
_MAX_VALUES = 50_000


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    input: str | Annotated[list[str], Field(min_length=1, max_length=_MAX_TEXTS, fail_fast=True)]
    encoding_format: Literal["float", "base64"] = "float"


class PostedEmbeddings:
    """Each batch is written as it comes, since all together may be millions of numbers."""

    def __init__(self, pipeline: Pipeline, caller: Caller, body: Json) -> None:
        self._pipeline = pipeline
        self._caller = caller
        self._body = body
        self._parts: list[bytes] = []
        self._count = 0

    def read(self) -> Operation[Any]:
        body, name = read_all(self._body, _MAX_VALUES), self._body["model"]
        if not self._pipeline.catalog.encodes(name):
            raise InvalidRequest(f"{quote(name)} is not an embedder")
        given = read_body(_Body, body)
        self._is_packed = given.encoding_format == "base64"
        texts = [given.input] if isinstance(given.input, str) else given.input
        if not all(texts):
            raise InvalidRequest("input is empty")
        return EncodeOperation(self._caller, name, texts)

    def events(self, pieces: list[Any]) -> bytes:
        raise AssertionError("embeddings do not stream")

    def keep(self, pieces: list[Outputs]) -> None:
        self._parts += map(self._part, pieces)

    def whole(self, outcome: Outcome) -> list[bytes]:
        usage = outcome.usage
        assert usage
        counts: Json = {"prompt_tokens": usage.input_tokens, "total_tokens": usage.input_tokens}
        counts |= {"estimated": True} if usage.estimated else {}
        head = write_json({"object": "list", "model": self._body["model"], "usage": counts})
        return [head[:-1] + b',"data":[', *self._parts, b"]}"]

    def _part(self, outputs: Outputs) -> bytes:
        values, width = outputs["embedding"].values, outputs["embedding"].shape[1]
        rows, separator = [], b"," if self._count else b""
        for start in range(0, len(values), width):
            row = values[start : start + width]
            vector = base64.b64encode(struct.pack(f"<{width}f", *row)) if self._is_packed else row
            rows.append({"object": "embedding", "index": self._count, "embedding": vector})
            self._count += 1
        return separator + write_json(rows)[1:-1]
