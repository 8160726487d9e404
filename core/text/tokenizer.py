"""The one module that knows both APIs of `tokenizers`.

transformers holds the library at 0.22. A plain install gets 1.0, which is far faster, and where
a tokenizer is compiled before use.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from headrace.core.errors import SetupError
from headrace.core.text.token_bytes import of_byte_level, of_sentencepiece
from headrace.core.text.tokenizer_settings import TokenizerSettings

_BYTE_LEVEL_SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"


class Tokenizer:
    """tokenizer.json, as the folder's other files amend it. It never pads and never truncates."""

    def __init__(
        self, folder: Path, definition: str | None = None, settings: TokenizerSettings | None = None
    ) -> None:
        """`definition` replaces the folder's tokenizer.json, and `settings` its other files."""
        path = folder / "tokenizer.json"
        try:
            definition = definition or path.read_text("utf-8-sig")
            self._use(loaded := tokenizers.Tokenizer.from_str(definition))
        except Exception as error:  # the library raises nothing narrower
            raise SetupError(f"cannot read {path}: {error}") from None
        self.settings = settings or TokenizerSettings.read(folder)
        self._is_byte_level = _BYTE_LEVEL_SPACE in self._spelled(" a")
        vocabulary = self._vocabulary()
        self.identity = _identity(vocabulary)
        """It is the same where every id of tokenizer.json means the same token. Builds store it."""
        self.amendments: list[str] = []
        """What the other files have changed."""
        if self._has_other_prefix_space():
            self.amendments.append("add_prefix_space")
            loaded = _with_prefix_space(definition, self.settings.stated["add_prefix_space"])
            self._use(loaded)
        if tokens := self._tokens_to_add(len(vocabulary)):
            self.amendments += map(repr, tokens)
            loaded.add_tokens(tokens)
            self._use(loaded)
            vocabulary = self._vocabulary()
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.longest_token_chars: int = max(map(len, vocabulary))
        self.special_tokens: dict[str, int] = {
            token.content: token_id for token_id, token in self._added.items() if token.special
        }

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        """`framed` adds the tokens that tokenizer.json puts around a text, such as BOS."""
        return self.encode_all([text], framed=framed)[0]

    def encode_all(self, texts: Sequence[str], *, framed: bool = False) -> list[list[int]]:
        # In 0.22 only the batch call lets other threads run meanwhile.
        encodings = self._tokenizer.encode_batch(list(texts), add_special_tokens=framed)
        return [encoding.ids for encoding in encodings]

    def encode_pair(self, first: str, second: str) -> list[tuple[int, int]]:
        """Each token with its type, framed as a cross-encoder reads two texts."""
        (encoding,) = self._tokenizer.encode_batch([(first, second)], add_special_tokens=True)
        return list(zip(encoding.ids, encoding.type_ids, strict=True))

    def decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return text

    def token_id(self, spelling: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(spelling)
        return token

    def spelling(self, token: int) -> str:
        """As the vocabulary has it. It is empty for an id that only the model has."""
        if token in self._added:
            return str(self._added[token].content)
        return self._tokenizer.id_to_token(token) or ""

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, maybe part of a character. A special one is spelled."""
        spelling = self.spelling(token)
        if token in self._added:
            return spelling.encode()
        return of_byte_level(spelling) if self._is_byte_level else of_sentencepiece(spelling)

    def _use(self, loaded: Any) -> None:
        if hasattr(loaded, "compile"):
            loaded.padding = loaded.truncation = None
            self._tokenizer = loaded.compile()
            self._added = self._tokenizer.added_tokens
        else:
            loaded.no_padding()
            loaded.no_truncation()
            self._tokenizer = loaded
            self._added = loaded.get_added_tokens_decoder()

    def _vocabulary(self) -> dict[str, int]:
        added = {token.content: token_id for token_id, token in self._added.items()}
        return dict(self._tokenizer.get_vocab() | added)

    def _spelled(self, text: str) -> str:
        return "".join(map(self.spelling, self.encode(text)))

    def _has_other_prefix_space(self) -> bool:
        wanted = self.settings.stated.get("add_prefix_space")
        adds_one = _BYTE_LEVEL_SPACE in self._spelled("a")
        return self._is_byte_level and isinstance(wanted, bool) and wanted != adds_one

    def _tokens_to_add(self, size: int) -> list[Any]:
        """Those that the settings have and tokenizer.json lacks, or has with other flags."""
        known = {token.content: token for token in self._added.values()}
        specials = [*self.settings.named.values(), *self.settings.unnamed]
        wanted: dict[str, dict[str, bool]] = self.settings.added | {
            text: {}
            for text in specials
            if text not in self.settings.added and self.token_id(text) is not None
        }
        wanted |= self._new_specials(size + sum(self.token_id(each) is None for each in wanted))
        tokens = []
        for text, flags in wanted.items():
            if text not in known or any(getattr(known[text], key) != flags[key] for key in flags):
                special = flags.get("special", False) or text in specials
                tokens.append(tokenizers.AddedToken(text, **flags | {"special": special}))
        return tokens

    def _new_specials(self, first_id: int) -> dict[str, dict[str, bool]]:
        """Those that are only named get the next ids, as far as the model has rows for them."""
        settings = self.settings
        new = [
            (text, flags)
            for text, flags in settings.specials.items()
            if text not in settings.added and self.token_id(text) is None
        ]
        rows = settings.model_tokens
        return dict(new[: max(0, rows - first_id)] if rows else new)


def _with_prefix_space(definition: str, adds_one: bool) -> Any:
    """transformers changes only a pre-tokenizer that stands alone."""
    described = json.loads(definition)
    if "add_prefix_space" in (described["pre_tokenizer"] or {}):
        described["pre_tokenizer"]["add_prefix_space"] = adds_one
    return tokenizers.Tokenizer.from_str(json.dumps(described))


def _identity(spellings: dict[str, int]) -> str:
    """A sum needs no sorting, which would keep every other thread waiting."""
    digests = (
        hashlib.blake2b(f"{token_id} {spelling}".encode(), digest_size=8).digest()
        for spelling, token_id in spellings.items()
    )
    return f"{sum(map(int.from_bytes, digests)) % 2**64:016x}"
