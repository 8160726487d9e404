"""Giving an engine's log probabilities the texts of their tokens.

All of it is lazy. A front end reads each event's in order, a few at a time.
"""

import codecs
import itertools
from collections.abc import Iterable, Iterator, Sequence

from headrace.core.requests import Logprob, ScoredToken
from headrace.core.text.completion import Completion


class Scorer:
    """Owns one answer's log probabilities that the client has not been given yet."""

    def __init__(self, completion: Completion) -> None:
        self._completion = completion
        self._tokenizer = completion.codec.tokenizer
        self._special = frozenset(self._tokenizer.special_tokens.values())
        self._of_prompt: Iterable[ScoredToken] = ()
        self._unsent: list[Iterable[tuple[int, Logprob]]] = []
        self._offsets = _Offsets(len(completion.echo))
        self._has_begun = completion.continues_text

    def add_prompt(self, logprobs: Iterable[Logprob]) -> None:
        self._of_prompt = self._scored_prompt(logprobs)

    def add(self, tokens: Sequence[int], logprobs: Iterable[Logprob]) -> None:
        """Those past the last of the `tokens` are left out."""
        self._unsent.append(zip(tokens, logprobs, strict=False))

    def take(self) -> Iterator[ScoredToken]:
        of_prompt, unsent, self._of_prompt, self._unsent = self._of_prompt, self._unsent, (), []
        return itertools.chain(of_prompt, self._scored_answer(itertools.chain(*unsent)))

    def _scored_prompt(self, logprobs: Iterable[Logprob]) -> Iterator[ScoredToken]:
        """A tokenizer may add an opening token or a space, which the echo does not show."""
        tokens, echo = self._completion.token_request.prompt, self._completion.echo.encode()
        at, offsets = 0, _Offsets(0)
        for token, logprob in zip(tokens, itertools.chain([None], logprobs), strict=False):
            scored = self._scored(token, logprob)
            spellings = (scored.utf8, scored.utf8.removeprefix(b" "))
            shown = next((each for each in spellings if echo.startswith(each, at)), None)
            if shown is None:
                shown = b"" if token in self._special else scored.utf8
            at += len(shown)
            scored.offset = offsets.add(shown)
            yield scored

    def _scored_answer(self, pairs: Iterable[tuple[int, Logprob]]) -> Iterator[ScoredToken]:
        for token, logprob in pairs:
            scored = self._scored(token, logprob)
            shown = b"" if token in self._special else scored.utf8
            if shown and not self._has_begun:  # SentencePiece drops the space that opens a text
                self._has_begun = True
                if self._tokenizer.decode([token]).encode() == shown.removeprefix(b" "):
                    shown = shown.removeprefix(b" ")
            scored.offset = self._offsets.add(shown)
            yield scored

    def _scored(self, token: int, logprob: Logprob | None) -> ScoredToken:
        scored = self._spelled(token, logprob.value if logprob else None)
        scored.top = [self._spelled(*pair) for pair in logprob.top] if logprob else ()
        return scored

    def _spelled(self, token: int, value: float | None) -> ScoredToken:
        """Part of a character is spelled in escapes, so that no two tokens look alike."""
        utf8 = self._tokenizer.token_bytes(token)
        return ScoredToken(utf8.decode(errors="backslashreplace"), utf8, value)


class _Offsets:
    """Counts a text's characters as its bytes come. Bytes that are not UTF-8 show as U+FFFD."""

    def __init__(self, chars: int) -> None:
        self._chars = chars
        self._unfinished = b""

    def add(self, utf8: bytes) -> int:
        """Gives the place of the character that holds the first of these bytes."""
        offset = self._chars
        if self._unfinished:
            offset += len((self._unfinished + utf8[:1]).decode(errors="replace")) - 1
        data = self._unfinished + utf8
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._chars, self._unfinished = self._chars + len(text), data[used:]
        return offset
