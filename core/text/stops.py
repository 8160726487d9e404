"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Passes text on as soon as it cannot be the start of a stop string.

    The string that is completed first wins, so the result is the same however the text is cut.
    """

    def __init__(self, stop_words: Sequence[str]) -> None:
        self._stop_words = stop_words
        self._held = ""
        self.stopped = False

    def push(self, piece: str) -> str:
        if not self._stop_words:
            return piece
        text = self._held + piece
        matches = [
            (start + len(word), start)
            for word in self._stop_words
            if (start := text.find(word)) >= 0
        ]
        if matches:
            self.stopped = True
            self._held = ""
            return text[: min(matches)[1]]
        safe = min(_possible_start(text, word) for word in self._stop_words)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The text has ended, so what was held back was no stop string after all."""
        held, self._held = self._held, ""
        return held


def _possible_start(text: str, word: str) -> int:
    """Where the longest end of `text` that begins `word` starts."""
    start = max(0, len(text) - len(word))
    while (start := text.find(word[0], start)) >= 0:
        if word.startswith(text[start:]):
            return start
        start += 1
    return len(text)
