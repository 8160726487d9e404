"""Splitting an answer into reasoning, text and tool calls, however it is cut into pieces."""

from dataclasses import dataclass, replace

from headrace.core.requests import Finish, TextEvent
from headrace.core.text.calls import CallReader
from headrace.core.text.cursor import Cursor, Reading, discard
from headrace.core.text.reasoning import Marks
from headrace.core.text.tool_formats import ToolFormat


@dataclass(frozen=True, slots=True)
class Layout:
    """What an answer may hold."""

    marks: Marks | None = None
    starts_in_reasoning: bool = False
    format: ToolFormat | None = None
    names: frozenset[str] = frozenset()
    """Of the tools."""
    only_one_call: bool = False
    is_guided: bool = False
    """What follows the reasoning is one JSON value or other guided text, and holds no markers."""
    has_only_calls: bool = False
    """So the start of a call that is cut short is not given as text."""

    @property
    def markers(self) -> tuple[str, ...]:
        of_reasoning = self.marks.markers if self.marks else ()
        return of_reasoning + (self.format.markers if self.format and not self.is_guided else ())


class _Trimmed:
    """Text whose last whitespace is held back until more follows, since a marker may end it."""

    def __init__(self) -> None:
        self._ready: list[str] = []
        self._held: list[str] = []

    def add(self, text: str) -> None:
        if body := text.rstrip():
            self.release()
            self._ready.append(body)
        self._held.append(text[len(body) :])

    def release(self) -> None:
        self._ready += self._held
        self._held.clear()

    def add_untrimmed(self, text: str) -> None:
        self.release()
        self._ready.append(text)

    def take(self) -> str:
        text = "".join(self._ready)
        self._ready.clear()
        return text


class AnswerParser:
    """`read` the text as it comes, `take` what there is to send, and `finish`."""

    def __init__(self, layout: Layout, *, streams: bool, hidden: frozenset[str]) -> None:
        """`hidden` are the markers that are special tokens, which a client is not shown."""
        self.is_reasoning = layout.starts_in_reasoning
        self.is_plain = False
        """Whether all that may still come is text."""
        self.is_over = False
        """The answer has the one call that it may have."""
        self._layout = layout
        self._streams = streams
        self._hidden = hidden
        self._cursor = Cursor()
        self._reasoning, self._text = _Trimmed(), _Trimmed()
        self._calls = layout.format and CallReader(
            self._cursor, layout.format, layout.names, only_one=layout.only_one_call
        )
        self._reading = self._answer()

    @property
    def has_calls(self) -> bool:
        """Whether there are calls, and none was cut short."""
        return bool(self._calls and self._calls.count and self._calls.is_whole)

    def push(self, text: str) -> TextEvent | None:
        self.read(text)
        return self.take()

    def read(self, text: str) -> None:
        self._cursor.add(text)
        next(self._reading, None)

    def take(self) -> TextEvent | None:
        """An answer that does not stream has nothing to send before its end."""
        if not self._streams:
            return None
        event = self._event()
        return event if event.text or event.reasoning or event.calls else None

    def finish(self, text: str, finish: Finish) -> TextEvent:
        self._cursor.has_ended = True
        self.read(text)
        event = self._event()
        is_call = finish.reason == "stop" and self.has_calls
        event.finish = replace(finish, reason="tool_calls") if is_call else finish
        return event

    def _event(self) -> TextEvent:
        calls = self._calls.take() if self._calls else None
        return TextEvent(self._text.take(), reasoning=self._reasoning.take(), calls=calls or ())

    def _answer(self) -> Reading[None]:
        marks = self._layout.marks
        if marks and (yield from self._read_reasoning(marks)) and marks.around_answer:
            yield from self._read_wrapped(*marks.around_answer)
            if not (yield from self._cursor.peek()):
                return
        if self._calls:
            yield from self._read_calls(self._calls)
            if self.is_over or (self._calls.count and not (yield from self._cursor.peek())):
                return
        self._text.release()
        self.is_plain = True
        yield from self._cursor.until((), self._text.add_untrimmed)

    def _read_reasoning(self, marks: Marks) -> Reading[bool]:
        """Gives whether there was some, and free text follows it."""
        cursor = self._cursor
        space: list[str] = []
        yield from cursor.space(space.append)
        if not ((yield from cursor.skip(marks.opener)) or self.is_reasoning):
            self._text.add("".join(space))
            return False
        self.is_reasoning = True
        yield from cursor.space()
        yield from cursor.until((marks.closer,), self._reasoning.add)
        self.is_reasoning = False
        if self._layout.is_guided:
            return False
        yield from cursor.space()
        return True

    def _read_wrapped(self, opener: str, closer: str) -> Reading[None]:
        cursor = self._cursor
        if (yield from cursor.skip(opener)):
            yield from cursor.space()
            yield from cursor.until((closer,), self._text.add)
            yield from cursor.space()

    def _read_calls(self, calls: CallReader) -> Reading[None]:
        layout = self._layout
        say = discard if layout.has_only_calls else self._text.add
        assert layout.format
        if layout.is_guided or layout.format.may_be_bare:
            say((yield from calls.read("", is_bare=True)))
        while not (layout.is_guided or calls.has_enough):
            if (opener := (yield from self._cursor.until(layout.format.openers, say))) is None:
                break
            say((yield from calls.read("" if opener in self._hidden else opener, is_bare=False)))
        self.is_over = calls.has_enough
