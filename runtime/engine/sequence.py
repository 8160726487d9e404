"""One request's state inside the engine."""

import random
from array import array
from dataclasses import dataclass

from headrace.core.requests import TokenRequest, Tokens


class Sequence:
    __slots__ = (
        "_bans",
        "_draws",
        "_random",
        "blocks",
        "computed",
        "digests",
        "is_long",
        "is_plain",
        "limit",
        "named",
        "pending",
        "reads_history",
        "request",
        "row",
        "tokens",
    )

    def __init__(self, request: TokenRequest) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.limit = len(request.prompt) + request.max_tokens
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
        self.reads_history = bool(
            sampling.repetition_penalty != 1
            or sampling.presence_penalty
            or sampling.frequency_penalty
            or any(len(each) > 1 for each in request.banned_sequences)
        )
        """Whether choosing a token takes knowing all those before it."""
        bans = request.banned_sequences or request.min_tokens
        self.is_plain = sampling.greedy and not (self.reads_history or bans)
        self._random = None if sampling.greedy else random.Random(sampling.seed)
        self._draws: list[float] = []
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

    def draw(self, index: int) -> float:
        """The random number of the answer's token `index`, however often that is sampled."""
        assert self._random
        while len(self._draws) <= index:
            self._draws.append(self._random.random())
        return self._draws[index]

    def banned_next(self) -> list[int]:
        begun = (each for each in self._bans.get(self.tokens[-1], ()) if self.ends_with(each[:-1]))
        return [each[-1] for each in (*self._bans.get(None, ()), *begun)]

    def ends_with(self, tokens: Tokens) -> bool:
        """Whether the answer so far, not counting the prompt, ends with `tokens`."""
        start = len(self.tokens) - len(tokens)
        return len(tokens) <= self.output_length and tuple(self.tokens[start:]) == tokens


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
