"""Guessing an answer's next tokens by prompt lookup (Saxena, 2023), with no draft model.

Where the last few tokens have occurred before, what followed them then is the guess. A step checks
all of a guess at once, and keeps the tokens up to the first that the model would not have chosen.

A guessed token is worth its place only if its chance of being kept pays for the time that it adds
to the step. Both are learned as it runs, so guessing stops by itself once the batch is large.
"""

from array import array

from headrace.core.requests import Tokens
from headrace.runtime.engine.sequence import Chunk, Sequence

MAX_DRAFT_TOKENS = 8
MAX_SEQUENCES = 64
"""Beyond this, even looking is too dear: it keeps a step from overlapping the next."""

_MATCH_TOKENS = (6, 4, 3, 2, 1)
_SEARCHED_TOKENS = 4096
_TIMED_TOKENS = 256  # in larger steps, time grows with attention too
_MEMORY = 0.995
_DOUBT = 1.3  # a guessed token also takes a row of logits, which most timed tokens did not


class Speculation:
    def __init__(self) -> None:
        self.drafted = self.accepted = 0
        # By how many tokens have matched: how often the next was right, and how often it was tried.
        self._odds = {length: [1.0, 2.0] for length in range(1, _MATCH_TOKENS[0] + 1)}
        self._guesses: dict[Sequence, tuple[int, Tokens]] = {}
        self._sums = [0.0] * 5

    def drafts(self, chunks: list[Chunk]) -> list[tuple[Chunk, Tokens]]:
        self._guesses = {}
        decoding = [each for each in chunks if each.end - each.start == 1 and each.samples]
        least = self._least_chance(len(decoding), sum(each.end - each.start for each in chunks))
        drafts = []
        for chunk in decoding:
            if not chunk.sequence.reads_history:
                matched, guess = self._guesses[chunk.sequence] = look_up(chunk.sequence.tokens)
                chance, count = 1.0, 0
                while (
                    count < len(guess)
                    and (chance := chance * self._chance(matched + count)) > least
                ):
                    count += 1
                drafts.append((chunk, guess[:count]))
        return drafts

    def verify(self, chunk: Chunk, sampled: list[int]) -> list[int]:
        """Those of a chunk's sampled tokens that follow only tokens that were guessed rightly."""
        kept = 1
        while kept < len(sampled) and sampled[kept - 1] == chunk.draft[kept - 1]:
            kept += 1
        self.drafted += len(chunk.draft)
        self.accepted += kept - 1
        # A guess that was not sent teaches as much as one that was.
        matched, guess = self._guesses.pop(chunk.sequence, (0, ()))
        for index, (guessed, token) in enumerate(zip(guess, sampled[:kept], strict=False)):
            odds = self._odds[min(matched + index, _MATCH_TOKENS[0])]
            odds[:] = odds[0] * _MEMORY + (guessed == token), odds[1] * _MEMORY + 1
        return sampled[:kept]

    def saw_step(self, tokens: int, elapsed_s: float) -> None:
        """Least squares on relative errors, in which old steps fade."""
        if tokens <= _TIMED_TOKENS:
            terms = (1, tokens, tokens**2, elapsed_s, tokens * elapsed_s)
            pairs = zip(self._sums, terms, strict=True)
            self._sums = [old * _MEMORY + new / elapsed_s**2 for old, new in pairs]

    def _chance(self, matched: int) -> float:
        right, tried = self._odds[min(matched, _MATCH_TOKENS[0])]
        return right / tried

    def _least_chance(self, sequences: int, tokens: int) -> float:
        """The tokens that the batch would make anyway in the time that one more row takes."""
        count, xs, squares, ys, products = self._sums
        if (spread := count * squares - xs**2) <= 0.01 * xs**2:
            return sequences / (sequences + 4)  # until steps of several sizes have been timed
        row_s = max(0.0, (count * products - xs * ys) / spread)
        base_s = max(1e-6, (ys - row_s * xs) / count)
        return _DOUBT * sequences * row_s / (base_s + row_s * min(tokens, sequences))


def look_up(tokens: list[int]) -> tuple[int, Tokens]:
    """The longest ending that has occurred before, and what followed it last time."""
    recent = array("i", tokens[-_SEARCHED_TOKENS:])
    text, width = recent.tobytes(), recent.itemsize
    for length in _MATCH_TOKENS:
        ending, before = text[-length * width :], len(text) - 1
        while (at := text.rfind(ending, 0, before)) > 0 and at % width:
            before = at + len(ending) - 1
        if at >= 0:
            start = at // width + length
            return length, tuple(recent[start : start + MAX_DRAFT_TOKENS])
    return 0, ()
