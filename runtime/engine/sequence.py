"""One request's state inside the engine."""

import random
from dataclasses import dataclass

from headrace.core.requests import TokenRequest, Tokens


class Sequence:
    __slots__ = ("blocks", "computed", "digests", "random", "request", "tokens")

    def __init__(self, request: TokenRequest) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.computed = 0
        """How many of `tokens` have their keys and values in the cache."""
        self.blocks: list[int] = []
        self.digests: list[bytes] = []
        """For each full block, a digest of all the tokens up to its end."""
        self.random = random.Random(request.sampling.seed)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def output_length(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def output(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    def ends_with(self, tokens: Tokens) -> bool:
        """Whether the answer so far, not counting the prompt, ends with `tokens`."""
        start = len(self.tokens) - len(tokens)
        return len(tokens) <= self.output_length and tuple(self.tokens[start:]) == tokens


@dataclass(frozen=True, slots=True)
class Chunk:
    """The tokens of one sequence that a step computes: a piece of a prompt, or the last token."""

    sequence: Sequence
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def samples(self) -> bool:
        """Only the end of a sequence gives a next token."""
        return self.end == len(self.sequence.tokens)
