"""/tokenize and /detokenize, as vLLM has them. The gateway answers them by itself."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from headrace.core.errors import InvalidRequest, PromptTooLong, quote
from headrace.core.intents import Route, with_intent
from headrace.core.requests import TextRequest
from headrace.core.text.codec import TextCodec
from headrace.core.text.prompts import compose
from headrace.scheduler.frontends.exchange import Endpoint, Exchange, Json, read_all, write_json
from headrace.scheduler.frontends.openai.conversations import Conversation
from headrace.scheduler.frontends.openai.generation import MAX_ID_VALUES, MAX_VALUES, Count
from headrace.scheduler.frontends.openai.requests import Strict, read_body, refusal
from headrace.scheduler.pipeline.operations.tokenizing import off_the_loop
from headrace.scheduler.pipeline.serve import Pipeline

Work = Callable[[Json, TextCodec, Route], Json]

_MAX_CHARS = 1 << 20
_VALUES_IN_A_SLICE = 8192


class _Prompt(Strict):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class _Chat(Conversation):
    add_special_tokens: Literal[False] = False
    """The template writes those that the model needs."""
    return_token_strs: bool = False


class _Tokens(Strict):
    tokens: Annotated[list[Count], Field(fail_fast=True)]


class TokensApi:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def routes(self) -> dict[str, Endpoint]:
        tokenize = partial(self._post, _tokenize, MAX_VALUES)
        detokenize = partial(self._post, _detokenize, MAX_ID_VALUES)
        return {
            "POST /tokenize": Endpoint(tokenize, is_inference=True),
            "POST /detokenize": Endpoint(detokenize, is_inference=True),
        }

    def _post(
        self, work: Work, max_values: int, exchange: Exchange
    ) -> Coroutine[Any, Any, None] | None:
        body, grant, catalog = exchange.json(), exchange.caller.grant, self._pipeline.catalog
        if not isinstance(name := body.get("model") or self._only_llm(exchange), str):
            raise InvalidRequest("model is required")
        catalog.require(name, grant)
        if exchange.is_shed(name):
            return None
        if grant:
            grant.admit()
        if (route := catalog.route(name)) is None:
            raise refusal("model", " must be an LLM or an intent, whose tokenizers may differ")
        is_llm = catalog.chats(name)
        if not (codec := is_llm and (catalog.codec(route.model) or catalog.counter(route.model))):
            raise InvalidRequest(f"{quote(name)} is not an LLM whose tokenizer the gateway has")
        return self._answer(exchange, partial(work, read_all(body, max_values), codec, route))

    def _only_llm(self, exchange: Exchange) -> str | None:
        catalog = self._pipeline.catalog
        names = catalog.names(exchange.caller.grant)
        llms = [name for name in names if catalog.chats(name) and not catalog.is_routed(name)]
        return llms[0] if len(llms) == 1 else None

    async def _answer(self, exchange: Exchange, work: Callable[[], Json]) -> None:
        budget, size = self._pipeline.budget, exchange.caller.size
        budget.take(size)
        try:
            exchange.reply_in_parts(await off_the_loop(lambda: _written(work()), size))
        finally:
            budget.give_back(size)


def _written(body: Json) -> list[bytes]:
    """A long list goes in slices, since the loop's thread waits while any one is written."""
    parts: list[bytes] = []
    for name, value in body.items():
        parts.append(b'%b"%b":' % (b"," if parts else b"{", name.encode()))
        if not (value and isinstance(value, list)):
            parts.append(write_json(value))
            continue
        for start in range(0, len(value), _VALUES_IN_A_SLICE):
            written = write_json(value[start : start + _VALUES_IN_A_SLICE])
            parts.append((b"," if start else b"[") + written[1:-1])
        parts.append(b"]")
    return [*parts, b"}"]


def _tokenize(body: Json, codec: TextCodec, route: Route) -> Json:
    """Past the model's context too, since clients count tokens to find out what to cut."""
    given = read_body(_Chat, body) if "messages" in body else read_body(_Prompt, body)
    if isinstance(given, _Chat):
        messages = given.read_messages()
        request = TextRequest(messages[-1]["content"], messages=messages, chat=given.read_options())
    else:
        request = TextRequest(given.prompt)
    if request.chars > _MAX_CHARS:
        raise PromptTooLong(f"/tokenize takes up to {_MAX_CHARS} characters")
    if request.messages or route.intent:
        tokens = compose(codec.unbounded(), with_intent(request, route.intent), route.intent).tokens
    elif request.text:
        tokens = codec.unbounded().encode_text(request.text, framed=given.add_special_tokens)
    else:
        tokens = codec.tokenizer.encode("", framed=given.add_special_tokens)
    spellings = list(map(codec.tokenizer.spelling, tokens)) if given.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": codec.context_tokens,
        "tokens": tokens,
        "token_strs": spellings,
    }


def _detokenize(body: Json, codec: TextCodec, _: Route) -> Json:
    tokens, size = read_body(_Tokens, body).tokens, codec.model_tokens
    if max(tokens, default=0) >= size:
        raise refusal("tokens", f" has {max(tokens)}, but the vocabulary has {size} tokens")
    return {"prompt": codec.decode(tokens)}
