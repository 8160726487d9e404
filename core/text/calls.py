"""Reading tool calls out of an answer, in any of the formats.

A call is announced once its name is known and its arguments begin, and those then stream as the
model wrote them. What began like a call, and turns out to be none, is given back as text.
"""

import json
import re
from dataclasses import dataclass, field

from headrace.core.requests import CallDelta
from headrace.core.text.cursor import Cursor, Reading, discard
from headrace.core.text.tool_formats import ToolFormat
from headrace.core.text.tool_guides import NAME

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)
_BETWEEN_KEYS = re.compile(r"[\s,]*")
_NAME_CHARACTERS = re.compile(r"[A-Za-z0-9_.:/-]*")


@dataclass(slots=True)
class _Unsent:
    delta: CallDelta
    arguments: list[str] = field(default_factory=list)


class CallReader:
    def __init__(
        self, cursor: Cursor, format: ToolFormat, names: frozenset[str], *, only_one: bool
    ) -> None:
        self.count = 0
        self.is_whole = True
        """Whether the arguments of every call so far have come to their end."""
        self._cursor = cursor
        self._format = format
        self._names = names
        self._only_one = only_one
        self._unsent: list[_Unsent] = []

    @property
    def has_enough(self) -> bool:
        return self._only_one and self.count == 1

    def take(self) -> list[CallDelta]:
        """One piece for each call that has grown since the last time."""
        unsent, self._unsent = self._unsent, []
        for each in unsent:
            each.delta.arguments = "".join(each.arguments)
        return [each.delta for each in unsent]

    def read(self, lead: str, *, is_bare: bool) -> Reading[str]:
        """Reads one call or several, and gives back what was none, which may include `lead`."""
        cursor = self._cursor
        cursor.kept = [lead]
        yield from cursor.space()
        is_list = yield from cursor.skip("[")
        while (yield from self._call(is_bare=is_bare)):
            if self.has_enough:
                return ""
            yield from cursor.space()
            is_followed = (yield from cursor.skip(",")) or (yield from cursor.skip(";"))
            if not is_followed and (yield from cursor.peek()) != "{":
                yield from self._close(is_list=is_list)
                return ""
            cursor.kept = []
        kept, cursor.kept = cursor.kept, None
        return "".join(kept or ())

    def _close(self, *, is_list: bool) -> Reading[None]:
        for closer in ("]" if is_list else "", self._format.closer):
            yield from self._cursor.skip(closer)
            yield from self._cursor.space()

    def _call(self, *, is_bare: bool) -> Reading[bool]:
        yield from self._cursor.space()
        if (yield from self._cursor.skip("{")):
            return (yield from self._object(is_bare=is_bare))
        return bool(self._format.name_ends) and not is_bare and (yield from self._name_first())

    def _object(self, *, is_bare: bool) -> Reading[bool]:
        """With no opener, a call needs a known name and arguments. Other JSON is an answer."""
        cursor, before = self._cursor, self.count
        name: str | None = None
        early: list[str] = []  # arguments that cannot be streamed
        while (key := (yield from self._key())) is not None:
            is_announced = self.count > before
            if is_bare and not is_announced and key not in _CALL_KEYS:
                return False
            if key == "name" and name is None:
                name = yield from self._string()
                if not (name in self._names if is_bare else NAME.fullmatch(name or "")):
                    return False
            elif key not in _ARGUMENT_KEYS or is_announced or early:
                yield from cursor.json_value(discard)
            elif name and (yield from cursor.peek()) == "{":
                yield from self._stream(name)
            else:
                yield from cursor.json_value(early.append)
        is_closed = yield from cursor.skip("}")
        if self.count == before and is_closed and name and (early or not is_bare):
            self._add_whole(name, "".join(early) or "{}")
        return self.count > before

    def _name_first(self) -> Reading[bool]:
        cursor = self._cursor
        name: list[str] = []
        yield from cursor.run(_NAME_CHARACTERS, name.append)
        for marker in self._format.name_ends:
            if (yield from cursor.skip(marker)):
                yield from cursor.run(_NAME_CHARACTERS, discard)  # an id of the model's own
        yield from cursor.space()
        if not NAME.fullmatch("".join(name)) or (yield from cursor.peek()) != "{":
            return False
        yield from self._stream("".join(name))
        return True

    def _key(self) -> Reading[str | None]:
        cursor = self._cursor
        yield from cursor.run(_BETWEEN_KEYS, discard)
        if (key := (yield from self._string())) is None:
            return None
        yield from cursor.space()
        has_value = yield from cursor.skip(":")
        yield from cursor.space()
        return key if has_value else None

    def _string(self) -> Reading[str | None]:
        pieces: list[str] = []
        if (yield from self._cursor.peek()) == '"':
            yield from self._cursor.json_value(pieces.append)
        value = _loaded("".join(pieces))
        return value if isinstance(value, str) else None

    def _stream(self, name: str) -> Reading[None]:
        self._announce(name)
        was_whole, self.is_whole = self.is_whole, False
        self.is_whole = (yield from self._cursor.json_value(self._add_arguments)) and was_whole

    def _add_whole(self, name: str, arguments: str) -> None:
        """Some models put the arguments before the name, or inside a string."""
        value = _loaded(arguments)
        if isinstance(value, str):
            arguments, value = value.encode(errors="replace").decode(), _loaded(value)
        if isinstance(value, dict):
            self._announce(name)
            self._add_arguments(arguments)

    def _announce(self, name: str) -> None:
        self._cursor.kept = None
        self._unsent.append(_Unsent(CallDelta(self.count, id=self._format.new_id(), name=name)))
        self.count += 1

    def _add_arguments(self, text: str) -> None:
        if not self._unsent:
            self._unsent.append(_Unsent(CallDelta(self.count - 1)))
        self._unsent[-1].arguments.append(text)


def _loaded(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
