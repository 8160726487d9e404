"""An answer's calls of tools, as a text that can be set beside a shadow's."""

import json
from collections.abc import Iterable
from contextlib import suppress

from headrace.core.requests import CallDelta

_KEPT_CHARS = 4096


class SaidCalls:
    __slots__ = ("_calls", "_chars")

    def __init__(self) -> None:
        self._calls: dict[int, list[str]] = {}
        """Each one's name, and then the pieces of its arguments."""
        self._chars = 0

    def add(self, deltas: Iterable[CallDelta]) -> None:
        for delta in deltas:
            if self._chars < _KEPT_CHARS:
                arguments = delta.arguments[: _KEPT_CHARS - self._chars]
                self._calls.setdefault(delta.index, [delta.name or ""]).append(arguments)
                self._chars += len(arguments) + len(delta.name or "")

    def after(self, text: str) -> str:
        """Ids, spaces and the order of keys differ between pools that mean the same."""
        calls = (f"{name} {_canonical(''.join(rest))}" for name, *rest in self._calls.values())
        return "\n".join(filter(None, [text, *calls]))

    def reason(self, stated: str) -> str:
        """OpenAI says `stop` after a call that was asked for by name."""
        return "tool_calls" if self._calls and stated == "stop" else stated


def _canonical(arguments: str) -> str:
    with suppress(ValueError, RecursionError):
        return json.dumps(json.loads(arguments), ensure_ascii=False, sort_keys=True)
    return arguments
