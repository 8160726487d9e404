"""Reading OpenAI's requests. What would change the answer and cannot be done is refused by name."""

import secrets
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from headrace.core.contracts.text import MAX_WORD_BYTES, MAX_WORDS
from headrace.core.errors import InvalidRequest, quote
from headrace.core.requests import Message, Sampling, TextRequest

Json = dict[str, Any]
Body = TypeVar("Body", bound=BaseModel)

_COMPLETION_TOKENS = 16  # OpenAI's default there
_PARAM_CHARS = 80
_MAX_MISTAKES = 2048
_IGNORED = {
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "parallel_tool_calls",
}
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "stream": (False,),
    "best_of": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "suffix": ("",),
}

Count = Annotated[int, Field(ge=0, lt=2**31)]
Length = Annotated[int, Field(ge=1, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _Generation(_Strict):
    max_tokens: Length | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    seed: int | None = None
    stop: str | Annotated[list[str], Field(fail_fast=True)] = []
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    stream: bool = False
    stream_options: dict[str, bool | None] = {}
    # As vLLM has them.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    min_tokens: Count = 0
    repetition_penalty: Annotated[float, Field(gt=0, le=100)] = 1
    ignore_eos: bool = False


class _Part(_Strict):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[_Part], Field(fail_fast=True)]
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None


class _Chat(_Generation):
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Length | None = None


class _Completion(_Generation):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)]
    echo: bool = False


def read_chat(body: Json) -> TextRequest:
    given = read_body(_Chat, body)
    messages = tuple(
        Message(
            role="system" if each.role == "developer" else each.role,
            content=each.content
            if isinstance(each.content, str)
            else "".join(part.text for part in each.content),
        )
        for each in given.messages
    )
    limit = given.max_completion_tokens or given.max_tokens
    return _request(given, limit, text=messages[-1]["content"], messages=messages)


def read_completion(body: Json, *, has_intent: bool) -> TextRequest:
    given = read_body(_Completion, body)
    text = _not_empty("prompt", given.prompt if isinstance(given.prompt, str) else given.prompt[0])
    limit = given.max_tokens or (None if has_intent else max(_COMPLETION_TOKENS, given.min_tokens))
    return _request(given, limit, text=text, echo=given.echo)


def read_body(kind: type[Body], body: Json) -> Body:
    def asks_nothing(key: str, value: Any) -> bool:
        return any(value == each and type(value) is type(each) for each in _NEUTRAL.get(key, ()))

    asked = {
        key: value
        for key, value in body.items()
        if value is not None and key not in _IGNORED and not asks_nothing(key, value)
    }
    try:
        return kind.model_validate(asked)
    except ValidationError as error:
        if error.error_count() > _MAX_MISTAKES:  # listing them would take too long
            raise InvalidRequest(f"the request has {error.error_count()} mistakes") from None
        problem = max(error.errors(), key=lambda each: len(each["loc"]))
        name = ".".join(
            str(each) for each in problem["loc"] if "[" not in str(each) and each != "str"
        )
        is_unknown = problem["type"] == "extra_forbidden"
        advice = " is not supported; leave it out" if is_unknown else f": {problem['msg']}"
        refusal = InvalidRequest(quote(name) + advice)
        refusal.param = name[:_PARAM_CHARS]
        raise refusal from None


def _request(given: _Generation, max_tokens: int | None, **fields: Any) -> TextRequest:
    stops = list(filter(None, [given.stop] if isinstance(given.stop, str) else given.stop))
    if len(stops) > MAX_WORDS or any(len(each) > MAX_WORD_BYTES for each in stops):
        raise InvalidRequest(f"stop takes up to {MAX_WORDS} strings of {MAX_WORD_BYTES} characters")
    if max_tokens and given.min_tokens > max_tokens:
        raise InvalidRequest(f"min_tokens is {given.min_tokens}, above max_tokens ({max_tokens})")
    sampling = Sampling(
        temperature=given.temperature if given.top_p else 0,
        top_k=max(0, given.top_k),
        top_p=given.top_p or 1,
        seed=secrets.randbits(63) if given.seed is None else given.seed % 2**64,
        repetition_penalty=given.repetition_penalty,
        presence_penalty=given.presence_penalty,
        frequency_penalty=given.frequency_penalty,
    )
    return TextRequest(
        max_tokens=max_tokens,
        min_tokens=given.min_tokens,
        sampling=sampling,
        stop_words=tuple(stops),
        end_id=-1 if given.ignore_eos else None,
        stream=given.stream,
        has_own_seed=given.seed is not None,
        **fields,
    )


def _not_empty(name: str, text: str) -> str:
    if not text:
        raise InvalidRequest(f"{name} is empty")
    return text
