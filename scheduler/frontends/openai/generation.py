"""Reading a chat or a completion into text requests, one for each prompt."""

import functools
import secrets
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field
from pydantic_core import to_json

from headrace.core.contracts.text import MAX_WORD_BYTES, MAX_WORDS
from headrace.core.errors import InvalidRequest
from headrace.core.requests import (
    MAX_GUIDE_CHARS,
    MAX_LOGIT_BIASES,
    MAX_TOP_LOGPROBS,
    Guide,
    Sampling,
    TextRequest,
)
from headrace.scheduler.frontends.openai.conversations import Conversation
from headrace.scheduler.frontends.openai.requests import Json, Strict, read_body, refusal

MAX_VALUES = 50_000  # of a body that the gateway reads itself: 10,000 messages
MAX_ID_VALUES = 140_000  # of one that may hold token ids: it has room for 128K
MAX_CHOICES = 1024
"""Of one request: its prompts times `n`."""

_COMPLETION_TOKENS = 16  # OpenAI's default there
_WITH_DEFAULTS = frozenset(
    {
        *("temperature", "top_p", "top_k", "min_p", "max_tokens", "min_tokens"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    }
)

Count = Annotated[int, Field(ge=0, lt=2**31)]
Length = Annotated[int, Field(ge=1, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenIds = Annotated[list[Count], Field(fail_fast=True)]
_SEVERAL = Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)


class Asked(NamedTuple):
    prompts: list[TextRequest]
    n: int
    """How many choices each prompt gets."""


class _Schema(Strict):
    """It is always kept to, whatever `strict` says."""

    name: str | None = None
    description: str | None = None
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class _Format(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _Generation(Strict):
    n: Annotated[int, Field(ge=1, le=128)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    seed: int | None = None
    stop: str | Annotated[list[str], Field(fail_fast=True)] = ""
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[dict[str, float], Field(max_length=MAX_LOGIT_BIASES)] | None = None
    response_format: _Format | None = None
    stream: bool = False
    stream_options: dict[str, bool | None] | None = None
    # As vLLM has them.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    min_tokens: Count = 0
    repetition_penalty: Annotated[float, Field(gt=0, le=100)] = 1
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[Count], Field(max_length=MAX_WORDS)] | None = None


class _Chat(_Generation, Conversation):
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0


class _Completion(_Generation):
    prompt: str | TokenIds | Annotated[list[str], _SEVERAL] | Annotated[list[TokenIds], _SEVERAL]
    max_tokens: Count | None = None
    echo: bool = False
    logprobs: TopCount | None = None


def read_chat(body: Json) -> Asked:
    given = read_body(_Chat, body)
    if given.top_logprobs and not given.logprobs:
        raise refusal("top_logprobs", " needs logprobs to be true")
    messages = given.read_messages()
    request = _request(
        given,
        given.max_completion_tokens or given.max_tokens,
        text=messages[-1]["content"],
        messages=messages,
        chat=given.read_options(),
        logprobs=given.top_logprobs if given.logprobs else None,
    )
    return Asked([request], given.n)


def read_completion(body: Json, *, has_intent: bool) -> Asked:
    given = read_body(_Completion, body)
    limit = given.max_tokens
    if limit == 0 and not given.echo:
        raise refusal("max_tokens", " may be 0 only with echo")
    if limit is None and not has_intent:
        limit = max(_COMPLETION_TOKENS, given.min_tokens)
    scores_prompt = given.echo and given.logprobs is not None
    if scores_prompt and has_intent:
        raise refusal("echo", " with logprobs needs a model's name, since an intent adds a prompt")
    prompt: Any = given.prompt
    is_one = isinstance(prompt, str) or not prompt or type(prompt[0]) is int
    first, *others = [prompt] if is_one else prompt
    if (1 + len(others)) * given.n > MAX_CHOICES:
        raise refusal("n", f" times the number of prompts may be up to {MAX_CHOICES}")
    request = _request(
        given,
        limit,
        echo=given.echo,
        logprobs=given.logprobs,
        prompt_logprobs=given.logprobs if scores_prompt else None,
        **_prompt(first, has_intent),
    )
    more = [replace(request, **_prompt(each, has_intent)) for each in others]
    return Asked([request, *more], given.n)


def _prompt(prompt: Any, has_intent: bool) -> Json:
    if not prompt:
        raise refusal("prompt", " is empty")
    if isinstance(prompt, str):
        return {"text": prompt}
    if has_intent:
        raise refusal("prompt", " must be text for an intent; token ids need a model's name")
    return {"text": "", "prompt_ids": prompt}


def _request(given: _Generation, max_tokens: int | None, **fields: Any) -> TextRequest:
    if max_tokens is not None and given.min_tokens > max_tokens:
        raise InvalidRequest(f"min_tokens is {given.min_tokens}, above max_tokens ({max_tokens})")
    sampling = Sampling(
        temperature=given.temperature if given.top_p else 0,
        top_k=max(0, given.top_k),
        top_p=given.top_p or 1,
        seed=secrets.randbits(63) if given.seed is None else given.seed % 2**64,
        repetition_penalty=given.repetition_penalty,
        presence_penalty=given.presence_penalty,
        frequency_penalty=given.frequency_penalty,
        min_p=given.min_p,
        logit_bias=_logit_bias(given.logit_bias) if given.logit_bias else (),
    )
    return TextRequest(
        max_tokens=max_tokens,
        min_tokens=given.min_tokens,
        sampling=sampling,
        stop_words=_stop_words(given.stop) if given.stop else (),
        stop_token_ids=tuple(given.stop_token_ids or ()),
        end_id=-1 if given.ignore_eos else None,
        stream=given.stream,
        has_own_seed=given.seed is not None,
        unset=_unset(frozenset(given.model_fields_set)),
        guide=_guide(given.response_format) if given.response_format else None,
        **fields,
    )


@functools.lru_cache(maxsize=256)
def _unset(sent: frozenset[str]) -> frozenset[str]:
    return _WITH_DEFAULTS - sent - ({"max_tokens"} if "max_completion_tokens" in sent else set())


def _stop_words(stop: str | list[str]) -> tuple[str, ...]:
    words = tuple(filter(None, [stop] if isinstance(stop, str) else stop))
    if len(words) > MAX_WORDS or any(len(each) > MAX_WORD_BYTES for each in words):
        raise InvalidRequest(f"stop takes up to {MAX_WORDS} strings of {MAX_WORD_BYTES} characters")
    return words


def _logit_bias(biases: dict[str, float]) -> tuple[tuple[int, float], ...]:
    if not all(each.isascii() and each.isdecimal() and len(each) <= 10 for each in biases):
        raise refusal("logit_bias", " must have token ids for keys")
    return tuple((int(token), bias) for token, bias in biases.items())


def _guide(given: _Format) -> Guide | None:
    if (given.type == "json_schema") != (given.json_schema is not None):
        raise refusal("response_format.json_schema", " goes with the type json_schema")
    if given.json_schema is None or given.json_schema.schema_ is None:
        return None if given.type == "text" else Guide("json")
    if len(schema := to_json(given.json_schema.schema_).decode()) > MAX_GUIDE_CHARS:
        raise refusal("response_format", f" may have up to {MAX_GUIDE_CHARS} characters")
    return Guide("json_schema", schema)
