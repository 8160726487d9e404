"""Keeping special tokens apart from text that only spells them, in a prompt and in an answer."""

import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

from headrace.core.text.tokenizer import Tokenizer

_SEARCHED_CHARS = 1024
_PIECES_AT_ONCE = 256
_FIRST_SURROGATE = 0xD800
_PLACEHOLDER = re.compile("[%{]")


class Spellings:
    """Lets a template write special tokens, while all that a client wrote stays text.

    A spelling such as <|im_end|> in a client's text gets a secret mark after its first character.
    The rendered text is cut at the marks and tokenized in pieces, so no piece spells the token.

    A template could still put a spelling together, by cutting and joining a client's text. So those
    that are the template's own get another secret, a tag, in the same place. Whatever is spelled
    once it has been rendered is therefore not its own, and is marked before the tags come off.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._mark, self._tag = _secret(), _secret()
        openings = (
            f"{re.escape(first)}(?=({_any_of([each[1:] for each in group])}))"
            for first, group in groupby(sorted(tokenizer.special_tokens), lambda each: each[0])
        )
        self._opening = re.compile("|".join(openings) or "(?!)")
        self._newline_tokens = len(tokenizer.encode("\n"))

    def found_in(self, text: str) -> set[str]:
        return {match[0] + match[match.lastindex or 0] for match in self._matches(text)}

    def marked(self, value: Any) -> Any:
        """A copy of a JSON value, with every string and key marked."""
        if isinstance(value, str):
            return self._marked_text(value)
        if isinstance(value, dict):
            return {self.marked(key): self.marked(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.marked(each) for each in value]
        return value

    def marked_messages(self, messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """The same as `marked`, and quicker for those that have only a role and a content."""
        return [
            {**each, "content": self._marked_text(each["content"])}
            if len(each) == 2
            else self.marked(each)
            for each in messages
        ]

    def tagged(self, own: str, *, may_go_on: bool = False) -> str:
        """With `may_go_on`, also a spelling that is to be finished, as in <| or <|%s|>."""
        places = {match.end() for match in self._matches(own)}
        places.update(self._unfinished_in(own) if may_go_on else ())
        return _put_in(own, self._tag, sorted(places))

    def untagged(self, rendered: str) -> str:
        """Only what was tagged is left as a special token."""
        return self._marked_text(rendered).replace(self._tag, "")

    def encode(self, marked: str) -> list[int]:
        first, *rest = marked.split(self._mark)
        tokens = self._tokenizer.encode(first)
        for start in range(0, len(rest), _PIECES_AT_ONCE):
            # Some tokenizers put a space before a text. A newline takes it, and is dropped.
            pieces = ["\n" + piece for piece in rest[start : start + _PIECES_AT_ONCE]]
            for piece in self._tokenizer.encode_all(pieces):
                tokens += piece[self._newline_tokens :]
        return tokens

    def as_text(self, marked: str) -> str:
        """For a server that tokenizes by itself. An unseen character breaks each spelling."""
        return marked.replace(self._mark, "\N{ZERO WIDTH SPACE}")

    def unmarked(self, marked: str) -> str:
        return marked.replace(self._mark, "").replace(self._tag, "")

    def _unfinished_in(self, text: str) -> Iterator[int]:
        """The place after the first character of each beginning of a spelling that lacks an end."""
        spellings, longest = self._tokenizer.special_tokens, self._tokenizer.longest_token_chars
        firsts = {each[0] for each in spellings}
        for end in (*(match.start() for match in _PLACEHOLDER.finditer(text)), len(text)):
            for start in range(max(0, end - longest), end):
                begun = text[start:end]
                if begun[0] in firsts and any(each.startswith(begun) for each in spellings):
                    yield start + 1

    def _marked_text(self, text: str) -> str:
        if len(text) <= _SEARCHED_CHARS and not self._opening.search(text):
            return text
        return _put_in(text, self._mark, (match.end() for match in self._matches(text)))

    def _matches(self, text: str) -> Iterator[re.Match[str]]:
        """In windows, since a search keeps every other thread waiting until it ends."""
        for start in range(0, len(text), _SEARCHED_CHARS):
            end = start + _SEARCHED_CHARS
            found = self._opening.finditer(text, start, end + self._tokenizer.longest_token_chars)
            yield from (match for match in found if match.start() < end)


class StandIns:
    """Characters that stand for special tokens in an answer, where a decoder leaves nothing.

    Stop strings and the markers of tool calls may hold special tokens. Each such token becomes a
    lone surrogate, which no decoded text has, until the search for stop strings has passed it.
    """

    def __init__(self, tokenizer: Tokenizer, in_stops: set[str], markers: frozenset[str]) -> None:
        codes = dict(enumerate(sorted(in_stops | markers), start=_FIRST_SURROGATE))
        self.by_token = {tokenizer.special_tokens[each]: chr(code) for code, each in codes.items()}
        self._by_spelling = {each: chr(code) for code, each in codes.items()}
        self._nothing = dict.fromkeys(codes, "")
        self._markers = {code: each if each in markers else "" for code, each in codes.items()}

    def put_in(self, word: str, spelled_in_it: set[str]) -> str:
        """A stop string as it looks where the model writes it with special tokens."""
        for spelling in sorted(spelled_in_it, key=len, reverse=True):
            word = word.replace(spelling, self._by_spelling[spelling])
        return word

    def removed(self, text: str) -> str:
        return text.translate(self._nothing)

    def with_markers(self, text: str) -> str:
        """Markers are spelled out, and the other stand-ins removed."""
        return text.translate(self._markers)


def _secret() -> str:
    """Of digits, which a template that changes the case of a text leaves as they are."""
    return str(10**31 + secrets.randbelow(9 * 10**31))


def _put_in(text: str, secret: str, places: Iterable[int]) -> str:
    return secret.join(text[start:end] for start, end in pairwise([0, *places, len(text)]))


def _any_of(words: Sequence[str]) -> str:
    """A pattern for sorted words that reads what they share once. Some models have a thousand."""
    branches = []
    for first, alike in groupby(filter(None, words), lambda each: each[0]):
        branches.append(re.escape(first) + _any_of([each[1:] for each in alike]))
    if not branches:
        return ""
    either = "|".join(branches)
    if "" in words:
        return f"(?:{either})?"
    return f"(?:{either})" if len(branches) > 1 else either
