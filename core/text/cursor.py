"""Reading text that arrives in pieces as if it were whole.

Each reading is a generator, which pauses when it has run out of text. So a parser that is made of
them never sees where the text was cut, and never goes back more than a marker's length.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

Result = TypeVar("Result")
Reading: TypeAlias = Generator[None, None, Result]
Writer = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_BRACKETS = re.compile(r'[^"{}\[\]<]*')
_SCALAR = re.compile(r"[\w.+-]*")


def discard(text: str) -> None:
    """The writer for text that is not needed."""


class Cursor:
    def __init__(self) -> None:
        self.has_ended = False
        self.kept: list[str] | None = None
        """While this is a list, all that is read is added to it."""
        self._text = ""
        self._at = 0

    def add(self, piece: str) -> None:
        self._text, self._at = self._text[self._at :] + piece, 0

    def peek(self) -> Reading[str]:
        """The next character. It is empty at the end."""
        while self._at == len(self._text) and not self.has_ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, chars: int) -> str:
        taken = self._text[self._at : self._at + chars]
        self._at += len(taken)
        if self.kept is not None:
            self.kept.append(taken)
        return taken

    def skip(self, literal: str) -> Reading[bool]:
        """Reads the literal if it comes next."""
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self.has_ended or not literal.startswith(ahead):
                return False
            yield
        self.take(len(literal))
        return True

    def run(self, characters: re.Pattern[str], write: Writer) -> Reading[None]:
        """Reads any number of one class of characters."""
        while True:
            if (match := characters.match(self._text, self._at)) and match.end() > self._at:
                write(self.take(match.end() - self._at))
            if self._at < len(self._text) or self.has_ended:
                return
            yield

    def space(self, write: Writer = discard) -> Reading[None]:
        return self.run(_SPACE, write)

    def until(self, markers: tuple[str, ...], write: Writer) -> Reading[str | None]:
        """Writes the text before the first marker, and gives that marker. None is the end."""
        others = _all_but_starts_of(markers)
        while True:
            yield from self.run(others, write)
            if not (yield from self.peek()):
                return None
            for marker in markers:
                if (yield from self.skip(marker)):
                    return marker
            write(self.take(1))

    def json_value(self, write: Writer) -> Reading[bool]:
        """Reads to where a value's brackets balance, and gives whether they did.

        JSON has no `<` outside a string, so that is the next marker, after a bracket was forgotten.
        """
        depth = 0
        while True:
            ahead = yield from self.peek()
            if ahead == '"':
                if not (yield from self._json_string(write)):
                    return False
            elif ahead in ("{", "[") or (depth and ahead in ("}", "]")):
                depth += 1 if ahead in "{[" else -1
                write(self.take(1))
            elif ahead in ("", "<"):
                return False
            else:
                yield from self.run(_BETWEEN_BRACKETS if depth else _SCALAR, write)
            if not depth:
                return True

    def _json_string(self, write: Writer) -> Reading[bool]:
        write(self.take(1))
        while True:
            yield from self.run(_IN_STRING, write)
            write(last := self.take(1))
            if last != "\\":
                return bool(last)
            yield from self.peek()
            write(self.take(1))


@functools.cache
def _all_but_starts_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    starts = "".join(re.escape(each[0]) for each in markers)
    return re.compile(f"[^{starts}]*" if starts else r"(?s:.*)")
