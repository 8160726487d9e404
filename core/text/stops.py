"""Finding stop strings in text that arrives in pieces."""

import bisect
from collections.abc import Sequence


class StopScanner:
    """Passes text on as soon as it cannot be the start of a stop string.

    The string that is completed first wins, so the result is the same however the text is cut.
    """

    def __init__(self, stop_words: Sequence[str]) -> None:
        self._stop_words = sorted(stop_words)
        self._first_characters = {word[0] for word in stop_words}
        self._held = ""
        self.stopped = False

    def push(self, piece: str, *, may_stop: bool = True) -> str:
        """Without `may_stop`, a string that ends in this piece is text like any other."""
        if not self._held and self._first_characters.isdisjoint(piece):
            return piece
        text, new = self._held + piece, len(self._held) + 1
        matches = [
            (start + len(word), start)
            for word in (self._stop_words if may_stop else ())
            if word[-1] in piece and (start := text.find(word, max(0, new - len(word)))) >= 0
        ]
        if matches:
            self.stopped = True
            self._held = ""
            return text[: min(matches)[1]]
        safe = 0  # a place that is ruled out is sent, and so is never looked at again
        while safe < len(text) and not self._begins_a_word(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The text has ended, so what was held back was no stop string after all."""
        held, self._held = self._held, ""
        return held

    def _begins_a_word(self, text: str) -> bool:
        at = bisect.bisect_left(self._stop_words, text)
        return at < len(self._stop_words) and self._stop_words[at].startswith(text)
