"""One request's state inside the engine."""

from array import array
from dataclasses import dataclass

import numpy as np

from headrace.core.contracts.logprobs import Table
from headrace.core.requests import Logprob, TokenRequest, Tokens
from headrace.runtime.engine import draw_settings
from headrace.runtime.engine.token_counts import TokenCounts

_NO_BIASES = np.empty((0, 2))


class Sequence:
    __slots__ = (
        "_bans",
        "_counts",
        "bans_or_biases",
        "biases",
        "blocks",
        "computed",
        "digests",
        "draw_settings",
        "is_long",
        "is_penalized",
        "is_plain",
        "limit",
        "logprobs",
        "named",
        "pending",
        "prompt_logprobs",
        "reads_history",
        "request",
        "row",
        "tokens",
        "unscored",
    )

    def __init__(self, request: TokenRequest) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.limit = len(request.prompt) + (request.max_tokens or 1)  # with 0, that one is dropped
        self.pending = 0
        """Tokens that the device is making. They follow `tokens`, and are not known here yet."""
        self.row = 0
        """Where the last of those is among its step's results."""
        self.computed = 0
        """How many tokens have their keys and values in the cache, or will by the next step."""
        self.blocks = array("i")
        self.digests: list[bytes] = []
        """For each full block, a digest of all the tokens up to its end."""
        self.named = 0
        """How many of its blocks others can find."""
        self.is_long = False
        """Whether it has passed the length at which LongRoPE rotates all of its keys anew."""

        sampling = request.sampling
        self.is_penalized = bool(
            sampling.repetition_penalty != 1
            or sampling.presence_penalty
            or sampling.frequency_penalty
        )
        self.reads_history = bool(
            self.is_penalized
            or request.guide
            or any(len(each) > 1 for each in request.banned_sequences)
        )
        """Whether choosing a token takes knowing all those before it."""
        bans = request.banned_sequences or request.min_tokens
        self.bans_or_biases = bool(bans or sampling.logit_bias)
        is_changed = self.is_penalized or self.bans_or_biases
        self.is_plain = sampling.greedy and not is_changed and request.logprobs is None
        self.draw_settings = b"" if sampling.greedy else draw_settings.pack(request)
        self.biases = np.array(sampling.logit_bias) if sampling.logit_bias else _NO_BIASES
        self._counts: TokenCounts | None = None

        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: Table | None = None
        """Like `logprobs`, they stay here only until they are sent."""
        self.unscored = 0 if request.prompt_logprobs is None else len(request.prompt) - 1
        """How many of the prompt's last tokens have yet to get their log probabilities."""

        self._bans: dict[int | None, list[Tokens]] = {}
        """By the token before their last, so that a step looks only at those that may apply."""
        for each in request.banned_sequences:
            self._bans.setdefault(each[-2] if len(each) > 1 else None, []).append(each)

    @property
    def output_length(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def output(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def reusable_tokens(self) -> int:
        """How many may come from the cache, which has no logits: not those that must give some."""
        return (len(self.request.prompt) if self.unscored else len(self.tokens)) - self.unscored - 1

    def token_counts(self) -> TokenCounts:
        if self._counts is None:
            self._counts = TokenCounts(self.request)
        self._counts.catch_up(self.tokens)
        return self._counts

    def banned_next(self) -> list[int]:
        begun = (each for each in self._bans.get(self.tokens[-1], ()) if self.ends_with(each[:-1]))
        return [each[-1] for each in (*self._bans.get(None, ()), *begun)]

    def ends_with(self, tokens: Tokens) -> bool:
        """Whether the answer so far, not counting the prompt, ends with `tokens`."""
        start = len(self.tokens) - len(tokens)
        answered = self.output_length + self.request.answered_tokens
        return len(tokens) <= answered and tuple(self.tokens[start:]) == tokens


@dataclass(slots=True)
class Chunk:
    """The tokens of one sequence that a step computes: a piece of a prompt, or the last token."""

    sequence: Sequence
    start: int
    end: int
    samples: int
    """How many of its last tokens give a next one: 1 at a sequence's end, and 1 for each guess."""
    draft: Tokens = ()
    """Guesses at what comes next, with which it ends."""
    is_void: bool = False
    """Its token is of no use, since its grammar's mask came too late."""
