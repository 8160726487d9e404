"""Turning tokens into text as they arrive.

SentencePiece drops the space that opens a text, so each token is decoded behind a fixed anchor,
whose own text is then cut off. A token that holds part of a character goes by its bytes.
"""

import codecs
from typing import cast

from headrace.core.text.tokenizer import Tokenizer

ANCHOR = "a"
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class TokenTexts(dict[int, str | bytes]):
    """What each token adds to a text, worked out at its first use. A special one adds nothing."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._anchor = tokenizer.encode(ANCHOR)
        self._anchor_chars = len(tokenizer.decode(self._anchor))

    def __missing__(self, token: int) -> str | bytes:
        text = self.tokenizer.decode([*self._anchor, token])[self._anchor_chars :]
        self[token] = self.tokenizer.token_bytes(token) if _UNFINISHED in text else text
        return self[token]


class IncrementalDecoder:
    """The text is the same however the tokens are grouped."""

    __slots__ = ("_has_begun", "_texts", "_unfinished")

    def __init__(self, texts: TokenTexts, *, continues_text: bool) -> None:
        """A new text, unlike a continuation, loses its first space."""
        self._texts = texts
        self._has_begun = continues_text
        self._unfinished = b""

    def push(self, *tokens: int) -> str:
        """The characters that `tokens` complete."""
        if not tokens:
            return ""
        first = self.add(tokens[0])
        if self._has_begun and not self._unfinished:
            try:  # far quicker, and it fails only on part of a character
                return first + "".join(map(self._texts.__getitem__, tokens[1:]))  # type: ignore[arg-type]
            except TypeError:
                pass
        return first + "".join(map(self.add, tokens[1:]))

    def add(self, token: int) -> str:
        """The characters that one token completes."""
        piece = self._texts[token]
        if type(piece) is not str:
            self._has_begun, data = True, self._unfinished + cast(bytes, piece)
            text, used = codecs.utf_8_decode(data, "replace", False)
            self._unfinished = data[used:]
            return text
        if not self._has_begun and piece:
            self._has_begun = True
            return self._texts.tokenizer.decode([token])
        return self.flush() + piece if self._unfinished and piece else piece

    def flush(self) -> str:
        """What is left of a character that was never finished."""
        rest, self._unfinished = self._unfinished, b""
        return rest.decode(errors="replace")
