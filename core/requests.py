"""Requests and the events that answer them, free of any protocol.

Those that are made for every request are not frozen, which would triple the cost of making them.
"""

import math
from dataclasses import dataclass
from typing import Literal, TypedDict, get_args

from headrace.core.errors import InvalidRequest, quote

CHARS_PER_TOKEN = 4
"""For weighing a text that we do not tokenize."""

MAX_READ_BYTES = 8 << 20
"""Of a request that the gateway reads itself: two million tokens. Others only pass through."""

MAX_GUIDE_CHARS = 256 << 10
MAX_LOGIT_BIASES = 1024
MAX_TOP_LOGPROBS = 20

Tokens = tuple[int, ...]
GuideKind = Literal["json", "json_schema", "regex", "ebnf_grammar", "structural_tag"]
FinishReason = Literal["stop", "length", "content_filter"]


class Message(TypedDict):
    role: str
    content: str


@dataclass(frozen=True, slots=True)
class Sampling:
    """How the next token is chosen. The default is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_p: float = 0.0
    """Tokens less likely than this share of the likeliest are never drawn."""
    logit_bias: tuple[tuple[int, float], ...] = ()
    """Pairs of a token and what is added to its logit."""

    def __post_init__(self) -> None:
        # Each rule is written so that NaN breaks it.
        rules = (
            ("temperature", 0 <= self.temperature < math.inf, "a finite number, 0 or more"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 < self.top_p <= 1, "between 0 and 1"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "finite and above 0"),
            ("presence_penalty", math.isfinite(self.presence_penalty), "a finite number"),
            ("frequency_penalty", math.isfinite(self.frequency_penalty), "a finite number"),
            ("min_p", 0 <= self.min_p <= 1, "between 0 and 1"),
        )
        for name, holds, expected in rules:
            if not holds:
                raise InvalidRequest(f"{name} is {getattr(self, name):g}; it must be {expected}")
        if self.logit_bias:
            self._check_logit_bias()

    def _check_logit_bias(self) -> None:
        if len(self.logit_bias) > MAX_LOGIT_BIASES:
            raise InvalidRequest(f"logit_bias may have up to {MAX_LOGIT_BIASES} tokens")
        if len(dict(self.logit_bias)) < len(self.logit_bias):
            raise InvalidRequest("logit_bias has a token twice")
        for token, bias in self.logit_bias:
            if not 0 <= token < 1 << 31:
                raise InvalidRequest(f"logit_bias has the token {token}, which is no token id")
            if not -100 <= bias <= 100:
                raise InvalidRequest(f"logit_bias has {bias:g}; it must be between -100 and 100")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1


@dataclass(frozen=True, slots=True)
class Guide:
    """A grammar that the whole answer must follow."""

    kind: GuideKind
    text: str = ""
    """A schema, a pattern, a grammar or xgrammar's structural tag. `json`, any object, has none."""

    def __post_init__(self) -> None:
        if self.kind not in get_args(GuideKind):
            kinds = ", ".join(get_args(GuideKind))
            raise InvalidRequest(f"guided_decoding_guide_type is {quote(self.kind)}; use {kinds}")
        if self.kind == "json" and self.text:
            raise InvalidRequest("the guide type json takes no guide; json_schema takes a schema")
        if self.kind != "json" and not self.text:
            raise InvalidRequest(f"the guide type {self.kind} needs a guided_decoding_guide")
        if len(self.text) > MAX_GUIDE_CHARS:
            raise InvalidRequest(f"a {self.kind} may have up to {MAX_GUIDE_CHARS} characters")


@dataclass(slots=True)
class Logprob:
    """The model's log probability of one token, before any penalty, grammar or temperature."""

    value: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens in its place, with theirs, best first."""


@dataclass(slots=True)
class TextRequest:
    """What a client asks of an LLM."""

    text: str
    max_tokens: int | None = None
    min_tokens: int = 0
    sampling: Sampling = Sampling()
    stop_words: tuple[str, ...] = ()
    bad_words: tuple[str, ...] = ()
    end_id: int | None = None
    """Replaces the model's own end tokens; a negative one leaves none."""
    stream: bool = False
    echo: bool = False
    messages: tuple[Message, ...] = ()
    """A conversation, whose last message is `text`."""
    has_own_seed: bool = False
    """Otherwise we drew the seed, and it is no part of what the client asked."""

    @property
    def chars(self) -> int:
        return sum(len(each["content"]) for each in self.messages) or len(self.text)


@dataclass(slots=True)
class TokenRequest:
    """What an engine is asked."""

    prompt: list[int]
    max_tokens: int
    min_tokens: int = 0
    sampling: Sampling = Sampling()
    end_id: int | None = None
    """Ends the answer, and is not part of it."""
    stop_sequences: tuple[Tokens, ...] = ()
    """Each ends the answer, and is part of it."""
    banned_sequences: tuple[Tokens, ...] = ()
    stream: bool = False
    cache_salt: str = ""
    """Prompts share cached prefixes only if this is the same."""
    guide: Guide | None = None
    answered_tokens: int = 0
    """How many of the prompt's last tokens began this answer, on another replica.

    The guide and the penalties go on from them. `max_tokens` and `min_tokens` do not count them.
    """
    logprobs: int | None = None
    """Asks for each token's `Logprob`, with this many of the likeliest."""
    prompt_logprobs: int | None = None
    """The same for each token of the prompt but the first."""
    adapter: str = ""
    """The name of a LoRA adapter."""


@dataclass(slots=True)
class Usage:
    input_tokens: int
    output_tokens: int
    estimated: bool = False

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@dataclass(slots=True)
class Finish:
    reason: FinishReason
    input_tokens: int
    output_tokens: int
    estimated: bool = False


@dataclass(slots=True)
class TextEvent:
    """The next piece of an answer. Only the last piece has a `finish`."""

    text: str
    finish: Finish | None = None
