"""Grammars compiled for one model's tokens, and one answer's place in its grammar."""

import functools
import json
from importlib.metadata import version
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from headrace.core.errors import InvalidRequest
from headrace.core.guides.grammars import LIMITS, cannot_enforce, grammar_of
from headrace.core.guides.structural_tags import SpecialTokens
from headrace.core.requests import Guide, TokenRequest

_CACHED_GRAMMARS = 64
_OLDEST_LLGUIDANCE = (1, 9)


class Constraint:
    """One thread at a time may use it. llguidance lets others run meanwhile."""

    def __init__(
        self, guide: Guide, matcher: LLMatcher, ends: list[int], vocab: "Grammars"
    ) -> None:
        self.mask = b""
        """A bit for each token that may come next. It is empty once nothing more can follow."""
        self._guide = guide
        self._matcher = matcher
        self._ends = ends
        self._vocab = vocab

    def allows(self, token: int) -> bool:
        return bool(self.mask[token // 8] >> token % 8 & 1)

    def advance(self, tokens: list[int]) -> "Constraint":
        matcher, size = self._matcher, self._vocab.mask_bytes
        matcher.consume_tokens(tokens)
        mask = bytearray(b"" if matcher.is_stopped() else matcher.compute_bitmask())
        if matcher.is_error():
            raise cannot_enforce(self._guide, matcher.get_error())
        if matcher.is_stopped():
            self.mask = b""
            return self
        # The model's vocabulary may be padded beyond the tokenizer's, or lack its last tokens.
        mask = mask.ljust(size, b"\0")
        if matcher.is_accepting():  # llguidance knows one end token, and each request has its own
            own_end = self._vocab.tokenizer.eos_token
            mask[own_end // 8] &= ~(1 << own_end % 8)
            for token in self._ends:
                mask[token // 8] |= 1 << token % 8
        elif self._guide.kind != "structural_tag":  # a pattern may spell one in ways that we miss
            for token in self._ends:
                mask[token // 8] &= ~(1 << token % 8)
        self.mask = bytes(mask[:size])
        return self


class Grammars:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        """This holds the GIL, for up to a second. It raises OSError or ValueError."""
        # 0.7 bounds no whitespace, and forces wrong tokens on SentencePiece models.
        if tuple(map(int, version("llguidance").split(".")[:2])) < _OLDEST_LLGUIDANCE:
            raise ValueError("it needs llguidance 1.9 or later")
        text = (folder / "tokenizer.json").read_text("utf-8")
        added = json.loads(text).get("added_tokens") or []
        own_end = next((each["id"] for each in added if each.get("special")), None)
        if own_end is None:
            raise ValueError("it has no special token")
        try:
            self.tokenizer = tokenizer = LLTokenizer(text, eos_token=own_end)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in Rust is no Exception
            raise ValueError(error) from None
        self.mask_bytes = -(-vocab_size // 8)
        self._specials = SpecialTokens(
            {
                each["content"]: each["id"]
                for each in added
                if tokenizer.is_special_token(each["id"])
            }
        )
        self._special_ids = set(self._specials.ids.values())
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def begin(self, request: TokenRequest) -> Constraint:
        assert request.guide
        matcher = self._compiled(request.guide).deep_copy()
        answered = request.prompt[len(request.prompt) - request.answered_tokens :]
        if matcher.try_consume_tokens(answered) < len(answered):
            raise InvalidRequest(f"the answer so far does not follow the {request.guide.kind}")
        # A stop that is text stays in the answer, so only the grammar can allow it.
        ends = [each[0] for each in request.stop_sequences if len(each) == 1]
        ends = [each for each in ends if each in self._special_ids]
        ends += [] if request.end_id is None else [request.end_id]
        return Constraint(request.guide, matcher, ends, self).advance([])

    def _compile(self, guide: Guide) -> LLMatcher:
        grammar = grammar_of(guide, self._specials)
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=LIMITS)
        if (
            problems := [matcher.get_error()]
            if matcher.is_error()
            else matcher.get_grammar_warnings()
        ):
            raise cannot_enforce(guide, problems[0])
        return matcher
