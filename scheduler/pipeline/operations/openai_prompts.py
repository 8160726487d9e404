"""The size and the prefix of a prompt that an OpenAI-compatible server will tokenize itself.

They only steer placement, and stand in for usage that a server does not give. So nothing here
refuses a request: what cannot be counted is estimated.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from headrace.core.config.schema import Intent
from headrace.core.errors import InvalidRequest
from headrace.core.intents import chat_messages
from headrace.core.requests import CHARS_PER_TOKEN, Message, TextRequest
from headrace.core.text.codec import TextCodec
from headrace.scheduler.policy.jobs import BLOCK_TOKENS, block_hashes, prefix_hashes
from headrace.scheduler.transport.json_body import Unread
from headrace.scheduler.upstreams.openai.replies import Json

BLOCK_BYTES = BLOCK_TOKENS * CHARS_PER_TOKEN

_IN_ORDER = (
    "tools",
    "query",
    "documents",
    "messages",
    "prompt",
    "input",
)  # as chat templates place them
_CHANGE_THE_PROMPT = frozenset(
    {
        "add_generation_prompt",
        "add_special_tokens",
        "chat_template",
        "chat_template_kwargs",
        "continue_final_message",
        "documents",
        "functions",
        "prompt_embeds",
        "suffix",
        "truncate_prompt_tokens",
    }
)
_COUNTED_CHARS = _SEARCHED_BYTES = 1 << 20
_COUNTED_VALUES = 10_000
_MEDIA_TOKENS = 1000
_MAX_MEDIA = 256
_MAX_ID = 1 << 31
# Inside a string these quotation marks would be escaped, so no text can pass for an image.
_MEDIA = re.compile(rb'"(?:file_data|image_url|url)": ?"data:|"data": ?"')


@dataclass(frozen=True, slots=True)
class PromptSize:
    tokens: int
    prefix: Sequence[int]
    is_exact: bool
    media_bytes: int = 0
    """By how much its images and sounds are larger than a text of as many tokens."""


def measure(body: Json, chars: int, codec: TextCodec | None, salt: str) -> PromptSize:
    """With a codec, this is as slow as tokenizing that many characters."""
    if codec and chars <= _COUNTED_CHARS and (size := _counted(body, codec, salt)):
        return size
    return _estimated(body, salt)


def measure_text(
    request: TextRequest, intent: Intent | None, codec: TextCodec | None, salt: str
) -> PromptSize:
    messages, tools = chat_messages(request, intent), request.chat.tools
    body: Json = (
        {"messages": messages} if messages else {"prompt": request.prompt_ids or request.text}
    )
    if tools:
        body["tools"] = tools.definitions
    return measure(body, request.chars, codec, salt)


def _counted(body: Json, codec: TextCodec, salt: str) -> PromptSize | None:
    """None unless the prompt is plain text, maybe with tools, or token ids."""
    if any(body.get(name) not in (None, [], {}) for name in _CHANGE_THE_PROMPT):
        return None
    prompt, messages = _read(body.get("prompt")), _plain(_read(body.get("messages")))
    tools = _read(body.get("tools"))
    if body.get("tools") and not (tools and messages):
        return None
    if messages and codec.chat:
        try:
            tokens = codec.chat.encode(messages)
        except InvalidRequest:
            return None
        if tools:  # each server writes them its own way, and all near the start
            tokens = codec.tokenizer.encode(json.dumps(tools, ensure_ascii=False)) + tokens
    elif isinstance(prompt, str):
        tokens = codec.tokenizer.encode(prompt, framed=True)
    elif isinstance(prompt, list) and all(type(x) is int and 0 <= x < _MAX_ID for x in prompt):
        tokens = prompt
    else:
        return None
    return PromptSize(max(1, len(tokens)), prefix_hashes(tokens, salt), is_exact=not tools)


def _estimated(body: Json, salt: str) -> PromptSize:
    """From the prompt's JSON. An image or a sound counts alike whatever its size in base64."""
    start, size, media, media_bytes = bytearray(), 0, 0, 0
    for name in filter(body.__contains__, _IN_ORDER):
        text = body[name].text if type(body[name]) is Unread else to_json(body[name])
        at, size = 0, size + len(text)
        while media < _MAX_MEDIA and (room := _SEARCHED_BYTES - len(start)) > 0:
            found = _MEDIA.search(text, at, at + room) if name == "messages" else None
            start += text[at : found.end() if found else at + room]
            if not found:
                break
            at = _end_of_string(text, found.end())
            # Its end tells it from another, where its start is only a file's header.
            start += text[max(found.end(), at - 64) : at]
            media, media_bytes = media + 1, media_bytes + at - found.end()
    media_bytes -= media * _MEDIA_TOKENS * CHARS_PER_TOKEN
    prefix = block_hashes(memoryview(start), BLOCK_BYTES, salt)
    tokens = 1 + (size - media_bytes) // CHARS_PER_TOKEN
    return PromptSize(tokens, prefix, is_exact=False, media_bytes=media_bytes)


def _end_of_string(text: bytes | memoryview, start: int) -> int:
    for at in range(start, len(text), _SEARCHED_BYTES):
        if (found := bytes(text[at : at + _SEARCHED_BYTES]).find(b'"')) >= 0:
            return at + found
    return len(text)


def _read(value: Any) -> Any:
    if type(value) is not Unread:
        return value
    with suppress(ValueError):
        return from_json(bytes(value.text)) if value.values <= _COUNTED_VALUES else None
    return None


def _plain(messages: Any) -> list[Message] | None:
    def is_plain(each: Any) -> bool:
        has_text = isinstance(each, dict) and each.keys() == {"role", "content"}
        return has_text and all(isinstance(value, str) for value in each.values())

    return messages if isinstance(messages, list) and all(map(is_plain, messages)) else None
