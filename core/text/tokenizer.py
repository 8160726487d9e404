"""The one module that knows both APIs of `tokenizers`.

transformers holds the library at 0.22. A plain install gets 1.0, which is far faster, and where
a tokenizer is compiled before use.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from headrace.core.errors import SetupError
from headrace.core.text.token_bytes import of_byte_level, of_sentencepiece


class Tokenizer:
    """Never pads and never truncates, whatever tokenizer.json asks for."""

    def __init__(self, folder: Path, definition: str | None = None) -> None:
        """`definition` is read in place of the folder's tokenizer.json."""
        path = folder / "tokenizer.json"
        try:
            loaded = tokenizers.Tokenizer.from_str(definition or path.read_text("utf-8"))
        except Exception as error:  # the library raises nothing narrower
            raise SetupError(f"cannot read {path}: {error}") from None
        if hasattr(loaded, "compile"):
            loaded.padding = loaded.truncation = None
            self._tokenizer = loaded.compile()
            added = self._tokenizer.added_tokens
        else:
            loaded.no_padding()
            loaded.no_truncation()
            self._tokenizer = loaded
            added = loaded.get_added_tokens_decoder()
        vocabulary = self._tokenizer.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        spellings = vocabulary | {token.content: token_id for token_id, token in added.items()}
        self.identity = _identity(spellings)
        """It is the same where every id means the same token. Builds store it."""
        self.longest_token_chars: int = max(
            map(len, [*vocabulary, *(each.content for each in added.values())])
        )
        self.special_tokens: dict[str, int] = {
            token.content: token_id for token_id, token in added.items() if token.special
        }
        self._added = {token_id: token.content for token_id, token in added.items()}
        self._is_byte_level = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}" in self._spelled(" a")

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        """`framed` adds the tokens that the model expects around a text, such as BOS."""
        return self.encode_all([text], framed=framed)[0]

    def encode_all(self, texts: Sequence[str], *, framed: bool = False) -> list[list[int]]:
        # In 0.22 only the batch call lets other threads run meanwhile.
        encodings = self._tokenizer.encode_batch(list(texts), add_special_tokens=framed)
        return [encoding.ids for encoding in encodings]

    def encode_pair(self, first: str, second: str) -> list[tuple[int, int]]:
        """Each token with its type, framed as a cross-encoder reads two texts."""
        (encoding,) = self._tokenizer.encode_batch([(first, second)], add_special_tokens=True)
        return list(zip(encoding.ids, encoding.type_ids, strict=True))

    def decode(self, tokens: list[int], *, with_special: bool = False) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=not with_special)
        return text

    def spelling(self, token: int) -> str:
        """As the vocabulary has it. It is empty for an id that only the model has."""
        return self._added.get(token) or self._tokenizer.id_to_token(token) or ""

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, maybe part of a character. A special one is spelled."""
        if token in self._added:
            return self._added[token].encode()
        read = of_byte_level if self._is_byte_level else of_sentencepiece
        return read(self.spelling(token))

    def _spelled(self, text: str) -> str:
        return "".join(map(self.spelling, self.encode(text)))


def _identity(spellings: dict[str, int]) -> str:
    """A sum needs no sorting, which would keep every other thread waiting."""
    digests = (
        hashlib.blake2b(f"{token_id} {spelling}".encode(), digest_size=8).digest()
        for spelling, token_id in spellings.items()
    )
    return f"{sum(map(int.from_bytes, digests)) % 2**64:016x}"
