"""Giving an engine's log probabilities the texts of their tokens.

All of it is lazy. A front end reads each event's in order, a few at a time.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from headrace.core.requests import Logprob, ScoredToken
from headrace.core.text.tokenizer import Tokenizer

_CONTINUATIONS = bytes(range(0x80, 0xC0))  # the bytes of UTF-8 that begin no character


class Scorer:
    """Owns one answer's log probabilities that the client has not been given yet."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._special = frozenset(tokenizer.special_tokens.values())
        self._prompt: tuple[Sequence[int], Iterable[Logprob]] | None = None
        self._unsent: list[Iterable[tuple[int, Logprob]]] = []
        self._offset = 0

    def add_prompt(self, tokens: Sequence[int], logprobs: Iterable[Logprob]) -> None:
        self._prompt = tokens, logprobs

    def add(self, tokens: Sequence[int], logprobs: Iterable[Logprob]) -> None:
        """Those past the last of the `tokens` are left out."""
        self._unsent.append(zip(tokens, logprobs, strict=False))

    def take(self, text: str) -> Iterator[ScoredToken]:
        """For the event that has this text. The first event's begins with any echo."""
        of_prompt = self._of_prompt(*self._prompt, text.encode()) if self._prompt else ()
        unsent, self._unsent, self._prompt = self._unsent, [], None
        return itertools.chain(of_prompt, self._of_answer(itertools.chain(*unsent)))

    def _of_prompt(
        self, tokens: Sequence[int], logprobs: Iterable[Logprob], echo: bytes
    ) -> Iterator[ScoredToken]:
        """A tokenizer may add an opening token or a space, which the echo does not show."""
        at = 0
        for token, logprob in zip(tokens, itertools.chain([None], logprobs), strict=False):
            scored = self._scored(token, logprob)
            spellings = (scored.utf8, scored.utf8.removeprefix(b" "))
            shown = next((each for each in spellings if echo.startswith(each, at)), None)
            if shown is None:
                shown = b"" if token in self._special else scored.utf8
            at += len(shown)
            self._offset += _chars(shown)
            yield scored

    def _of_answer(self, pairs: Iterable[tuple[int, Logprob]]) -> Iterator[ScoredToken]:
        for token, logprob in pairs:
            scored = self._scored(token, logprob)
            self._offset += 0 if token in self._special else _chars(scored.utf8)
            yield scored

    def _scored(self, token: int, logprob: Logprob | None) -> ScoredToken:
        scored = self._spelled(token, logprob.value if logprob else None)
        scored.offset = self._offset
        scored.top = [self._spelled(*pair) for pair in logprob.top] if logprob else ()
        return scored

    def _spelled(self, token: int, value: float | None) -> ScoredToken:
        """Part of a character is spelled in escapes, so that no two tokens look alike."""
        utf8 = self._tokenizer.token_bytes(token)
        return ScoredToken(utf8.decode(errors="backslashreplace"), utf8, value)


def _chars(utf8: bytes) -> int:
    return len(utf8.translate(None, _CONTINUATIONS))
