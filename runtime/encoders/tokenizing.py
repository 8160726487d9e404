"""Texts, and pairs of texts, as the rows that transformers' tokenizer would give an encoder.

Rows are padded on the right whatever side the tokenizer names, so each gets the answer that it
would get alone.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from headrace.core.checkpoint import read_settings
from headrace.core.contracts.encoders import Options
from headrace.core.errors import InvalidRequest, PromptTooLong, SetupError, quote, suggest
from headrace.core.text.tokenizer import Tokenizer
from headrace.runtime.encoders.description import Description

_FIRST, _SECOND = -1, -2
Frame = list[tuple[int, int]]
"""Each special token, or the place of a text, with its token type."""

_OF_BERT_NORMALIZER = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_CHARS_PER_TOKEN = 16  # more than any language needs, so that one try is nearly always enough
_MOST_CHARS_PER_TOKEN = 64  # so that tokenizing a text costs about what running it does, at most
_ALWAYS_READ_CHARS = 32_768
_SPARE_TOKENS = 64  # for the last word of a text's start, which may have been cut


@dataclass(frozen=True, slots=True)
class Row:
    ids: list[int]
    types: list[int]
    prompt_tokens: int = 0


class RowTokenizer:
    def __init__(self, model: Description) -> None:
        self._model = model
        settings = model.tokenizer.stated
        definition = read_settings(model.folder / "tokenizer.json")
        side = (definition.get("truncation") or {}).get("direction", "right")
        self._cuts_left = settings.get("truncation_side", side).lower() == "left"
        configured = json.dumps(_as_configured(definition, model))
        self._tokenizer = Tokenizer(model.folder, configured, model.tokenizer)
        self._single, self._pair = self._frames()
        if "token_type_ids" not in settings.get("model_input_names", ["token_type_ids"]):
            self._pair = [(token, 0) for token, _ in self._pair]

    def of_texts(self, texts: Sequence[str], options: Options, first_index: int = 0) -> list[Row]:
        """`first_index` is that of the first text in the client's request."""
        prompt, room = self._prompt(options), self._room(self._single, options)
        prompt_tokens = self._count(prompt) if prompt else 0
        rows = []
        for index, text in enumerate(texts, first_index):
            ids, is_whole = self._enough_of(prompt + text, room, index)
            if len(ids) > room and not options.truncates:
                raise self._too_long(index, len(ids) - room, is_whole=is_whole)
            rows.append(_framed(self._single, self._cut(ids, room), [], prompt_tokens))
            if not rows[-1].ids:
                raise InvalidRequest(f"the input at index {index} has no tokens")
        return rows

    def of_pairs(
        self, query: str, documents: Sequence[str], options: Options, first_index: int = 0
    ) -> list[Row]:
        prompt, room = self._prompt(options), self._room(self._pair, options)
        prompt_tokens = self._count(prompt) if prompt else 0
        first, rows = self._tokenizer.encode(prompt + query), []
        for index, document in enumerate(documents, first_index):
            second, is_whole = self._enough_of(document, max(room, len(first)), index)
            if (most := options.max_tokens_per_doc) and len(second) > most:
                second, is_whole = self._cut(second, most), is_whole or most < room
            if (excess := len(first) + len(second) - room) > 0 and not options.truncates:
                raise self._too_long(index, excess, is_whole=is_whole)
            kept, other = _share(room, len(first), len(second))
            parts = self._cut(first, kept), self._cut(second, other)
            rows.append(_framed(self._pair, *parts, prompt_tokens))
            if not rows[-1].ids:
                raise InvalidRequest(f"the input at index {index} has no tokens")
        return rows

    def _prompt(self, options: Options) -> str:
        name, prompts = options.prompt_name, self._model.prompts
        if name is None:
            return self._model.default_prompt
        if name not in prompts:
            raise InvalidRequest(f"the model has no prompt {quote(name)}; {suggest(name, prompts)}")
        return prompts[name]

    def _room(self, frame: Frame, options: Options) -> int:
        """How many tokens of text a row may hold."""
        most, special = self._model.max_tokens, sum(token >= 0 for token, _ in frame)
        asked = options.truncate_prompt_tokens
        if asked is None or asked == -1:
            return most - special
        if not special < asked <= most:
            raise InvalidRequest(
                f"truncate_prompt_tokens is {asked}; this model takes {special + 1} to {most}"
            )
        return asked - special

    def _count(self, prompt: str) -> int:
        """With the special tokens before it, and without the one that closes a text."""
        ids = _framed(self._single, self._tokenizer.encode(prompt), []).ids
        return len(ids) - (ids[-1] in self._tokenizer.special_tokens.values()) if ids else 0

    def _enough_of(self, text: str, count: int, index: int) -> tuple[list[int], bool]:
        """All its tokens, or more than `count` from the end that is kept; and whether it is all.

        So a text of megabytes costs no more than the part of it that the model can read.
        """
        most = max(_ALWAYS_READ_CHARS, _MOST_CHARS_PER_TOKEN * max(count, self._model.max_tokens))
        count += _SPARE_TOKENS
        chars = count * _CHARS_PER_TOKEN
        while chars < len(text):
            ids = self._tokenizer.encode(text[-chars:] if self._cuts_left else text[:chars])
            if len(ids) > count:
                return ids, False
            if chars == most:
                raise PromptTooLong(
                    f"the input is too long at index {index}: a text is read for up to {most} "
                    f"characters, and those have only {len(ids)} tokens; shorten it, or take out "
                    "its long runs of spaces or of characters with no space"
                )
            chars = min(4 * chars, most)
        return self._tokenizer.encode(text), True

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids[max(0, len(ids) - count) :] if self._cuts_left else ids[:count]

    def _too_long(self, index: int, excess: int, *, is_whole: bool) -> PromptTooLong:
        most = self._model.max_tokens
        size = f"{most + excess}" if is_whole else f"more than {most}"
        return PromptTooLong(
            f"the input is too long at index {index}: it has {size} tokens, and the model takes "
            f"{most}; shorten it, or set truncate to true"
        )

    def _frames(self) -> tuple[Frame, Frame]:
        """Around one text, and around two."""
        tokenizer = self._tokenizer
        if frame := tokenizer.settings.frame:
            before, after = (list(map(self._special, side)) for side in frame)
            single = [(token, 0) for token in (*before, _FIRST, *after)]
            return single, single + [(token, 1) for token in (*before, _SECOND, *after)]
        first, second = tokenizer.encode("a"), tokenizer.encode("b")
        single = [(token, 0) for token in tokenizer.encode("a", framed=True)]
        pair = _with_place(tokenizer.encode_pair("a", "b"), first, _FIRST)
        return _with_place(single, first, _FIRST), _with_place(pair, second, _SECOND)

    def _special(self, spelling: str) -> int:
        if (token := self._tokenizer.token_id(spelling)) is None:
            raise SetupError(f"{self._model.source}: tokenizer.json lacks the token {spelling}")
        return token


def _as_configured(definition: dict[str, Any], model: Description) -> dict[str, Any]:
    """transformers lets tokenizer_config.json overrule parts of tokenizer.json."""
    settings, normalizer = model.tokenizer.stated, definition.get("normalizer") or {}
    if normalizer.get("type") == "BertNormalizer":
        normalizer |= {
            own: settings[key] for key, own in _OF_BERT_NORMALIZER.items() if key in settings
        }
    if model.lower_case:
        steps = normalizer.get("normalizers", [normalizer] if normalizer else [])
        if (lower := {"type": "Lowercase"}) not in steps:
            definition["normalizer"] = {"type": "Sequence", "normalizers": [lower, *steps]}
    return definition


def _with_place(frame: Frame, text: list[int], place: int) -> Frame:
    """With `place` instead of the first run of that text's tokens."""
    ids = [token for token, _ in frame]
    start = next(at for at in range(len(ids)) if ids[at : at + len(text)] == text)
    return [*frame[:start], (place, frame[start][1]), *frame[start + len(text) :]]


def _framed(frame: Frame, first: list[int], second: list[int], prompt_tokens: int = 0) -> Row:
    ids: list[int] = []
    types: list[int] = []
    for token, token_type in frame:
        part = first if token == _FIRST else second if token == _SECOND else [token]
        ids += part
        types += [token_type] * len(part)
    return Row(ids, types, prompt_tokens)


def _share(room: int, first: int, second: int) -> tuple[int, int]:
    """How many tokens each of two texts keeps. The longer is cut first, down to half the room."""
    shorter = min(first, second, room // 2)
    if first > second:
        return min(first, room - shorter), shorter
    return shorter, min(second, room - shorter)
