"""The OpenAI API."""

import base64
import struct
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import web

from headrace.core.contracts.encoders import MAX_BATCH_SIZE
from headrace.core.errors import InvalidRequest, quote
from headrace.core.names import CLASSIFIER
from headrace.core.requests import Finish, TextEvent, TextRequest
from headrace.scheduler.frontends.exchange import Handler, Json, event, read_json, send_events
from headrace.scheduler.frontends.openai.requests import (
    Embedding,
    read_body,
    read_chat,
    read_completion,
)
from headrace.scheduler.frontends.service import Service, Visit
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.operations import openai as openai_relay
from headrace.scheduler.pipeline.operations.text import CHARS_PER_TOKEN
from headrace.scheduler.upstreams.openai.upstream import DONE


class OpenAiApi:
    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self) -> dict[str, Handler]:
        return {
            "POST /v1/chat/completions": self._post,
            "POST /v1/completions": self._post,
            "POST /v1/embeddings": self._post,
            "GET /v1/models": self._models,
            "GET /v1/models/{name:.+}": self._model,
        }

    async def _models(self, _: web.Request, caller: Caller) -> web.Response:
        catalog = self._service.catalog
        usable = [
            name
            for name in catalog.names(caller.grant)
            if catalog.takes_text(name) or self._embeds(name)
        ]
        return web.json_response({"object": "list", "data": list(map(_described, usable))})

    async def _model(self, request: web.Request, caller: Caller) -> web.Response:
        self._service.catalog.require(name := request.match_info["name"], caller.grant)
        return web.json_response(_described(name))

    async def _post(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        body, path = await read_json(request), request.path.removeprefix("/v1/")
        if not isinstance(name := body.get("model"), str):
            raise InvalidRequest("model is required")
        if not caller.session:
            caller.session = str(body.get("user") or body.get("safety_identifier") or "")
        if self._service.catalog.is_openai(name):
            return await openai_relay.forward(self._service, request, path, body, caller)
        if body.get("stream") is True and path != "embeddings":
            return await send_events(request, caller, self._chunks(name, path, body, caller))
        with Visit(self._service, name, caller):
            if path == "embeddings":
                return web.json_response(await self._embeddings(name, body, caller))
            shape = _Shape(name, path, caller)
            (answer,) = [
                each
                async for each in await self._generate(name, self._read(name, path, body), caller)
            ]
            return web.json_response(shape.whole(answer))

    async def _chunks(
        self, name: str, path: str, body: Json, caller: Caller
    ) -> AsyncGenerator[bytes, None]:
        with Visit(self._service, name, caller):
            asked, shape = self._read(name, path, body), _Shape(name, path, caller)
            async with aclosing(await self._generate(name, asked, caller)) as events:
                async for each in events:
                    data = event(shape.chunk(each))
                    if each.finish:
                        if (body.get("stream_options") or {}).get("include_usage"):
                            data += event(shape.usage_chunk(each.finish))
                        last = data + event(DONE)
                    else:
                        yield data
        yield last

    def _read(self, name: str, path: str, body: Json) -> TextRequest:
        if not self._service.catalog.takes_text(name):
            raise InvalidRequest(f"{quote(name)} is not an LLM whose tokenizer the gateway has")
        return read_completion(body) if path == "completions" else read_chat(body)

    async def _generate(
        self, name: str, asked: TextRequest, caller: Caller
    ) -> AsyncGenerator[TextEvent, None]:
        dispatcher = self._service.dispatcher
        return dispatcher.generate(await dispatcher.route(name, asked, caller), asked, caller)

    def _embeds(self, name: str) -> bool:
        return name in self._service.catalog.encoders and name != CLASSIFIER

    async def _embeddings(self, name: str, body: Json, caller: Caller) -> Json:
        if not self._embeds(name):
            raise InvalidRequest(f"{quote(name)} is not an embedder")
        given = read_body(Embedding, body)
        texts, data = given.texts, list[Json]()
        for start in range(0, len(texts), MAX_BATCH_SIZE):
            outputs = await self._service.dispatcher.encode(
                name, texts[start : start + MAX_BATCH_SIZE], caller
            )
            values, width = outputs["embedding"].values, outputs["embedding"].shape[1]
            for at in range(0, len(values), width):
                vector: object = values[at : at + width]
                if given.encoding_format == "base64":
                    vector = base64.b64encode(
                        struct.pack(f"<{width}f", *values[at : at + width])
                    ).decode()
                data.append({"object": "embedding", "index": len(data), "embedding": vector})
        tokens = 1 + sum(map(len, texts)) // CHARS_PER_TOKEN
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "estimated": True}
        return {"object": "list", "model": name, "data": data, "usage": usage}


class _Shape:
    """One answer, in the shape of a chat's or of a completion's."""

    def __init__(self, model: str, path: str, caller: Caller) -> None:
        self._chat = path != "completions"
        prefix = "chatcmpl" if self._chat else "cmpl"
        self._head = {
            "id": f"{prefix}-{caller.request_id}",
            "created": int(time.time()),
            "model": model,
        }
        self._role = {"role": "assistant"}

    def whole(self, answer: TextEvent) -> Json:
        assert answer.finish
        said = {"message": self._role | {"content": answer.text}}
        return self._wrapped("chat.completion", [self._choice(answer, said)]) | _usage(
            answer.finish
        )

    def chunk(self, piece: TextEvent) -> Json:
        said, self._role = {"delta": self._role | {"content": piece.text}}, {}
        return self._wrapped("chat.completion.chunk", [self._choice(piece, said)])

    def usage_chunk(self, finish: Finish) -> Json:
        return self._wrapped("chat.completion.chunk", []) | _usage(finish)

    def _choice(self, piece: TextEvent, said: Json) -> Json:
        reason = piece.finish.reason if piece.finish else None
        return {
            "index": 0,
            **(said if self._chat else {"text": piece.text}),
            "logprobs": None,
            "finish_reason": reason,
        }

    def _wrapped(self, kind: str, choices: list[Json]) -> Json:
        return {
            **self._head,
            "object": kind if self._chat else "text_completion",
            "choices": choices,
        }


def _usage(finish: Finish) -> Json:
    usage = {
        "prompt_tokens": finish.input_tokens,
        "completion_tokens": finish.output_tokens,
        "total_tokens": finish.input_tokens + finish.output_tokens,
    }
    return {"usage": usage | ({"estimated": True} if finish.estimated else {})}


def _described(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "headrace"}
