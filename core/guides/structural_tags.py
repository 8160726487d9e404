"""xgrammar's structural tags, which frame tool calls and reasoning, as a Lark grammar.

xgrammar matches a special token by its spelling. llguidance matches it only by its id, so the
spellings in a tag's own strings are replaced here. Those in a schema stay text.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from headrace.core.errors import InvalidRequest, quote
from headrace.core.guides.schemas import schema_rule

Format = dict[str, Any]

_FIELDS = {
    *("type", "value", "json_schema", "elements", "begin", "content", "end"),
    *("tags", "separator", "triggers", "at_least_one", "stop_after_first"),
}


class SpecialTokens:
    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        spellings = "|".join(map(re.escape, sorted(ids, key=len, reverse=True)))
        self._pattern = re.compile(f"({spellings or '(?!)'})")

    def is_spelled_in(self, text: str) -> bool:
        return bool(self._pattern.search(text))

    def split(self, text: str) -> list[str]:
        """Text and spellings by turns. It begins and ends with text, which may be empty."""
        return self._pattern.split(text)


def structural_tag_grammar(tag: Any, specials: SpecialTokens) -> str:
    writer = _Writer(specials)
    try:
        start = writer.write(tag["format"])
    except KeyError as error:
        raise InvalidRequest(f"the structural_tag lacks the field {error}") from None
    except (TypeError, AttributeError):
        raise InvalidRequest("the structural_tag has a field of the wrong type") from None
    return "\n".join([f"start: {start}", "TEXT: /(?s:.*)/", *writer.rules])


class _Writer:
    """Each method returns a Lark expression, and adds the rules that it names."""

    def __init__(self, specials: SpecialTokens) -> None:
        self.rules: list[str] = []
        self._specials = specials

    def write(self, part: Format) -> str:
        if unknown := part.keys() - _FIELDS:
            raise InvalidRequest(f"the structural_tag field {quote(min(unknown))} is not supported")
        match part["type"]:
            case "const_string":
                return self._literal(part["value"])
            case "json_schema":
                return self._rule(schema_rule(part["json_schema"]))
            case "any_text":
                return "TEXT"
            case "sequence":
                return self._rule(" ".join(map(self.write, part["elements"])))
            case "or":
                return self._rule(" | ".join(map(self.write, part["elements"])))
            case "tag":
                return self._tag(part)
            case "tags_with_separator":
                return self._separated(part)
            case "triggered_tags":
                return self._triggered(part)
            case other:
                raise InvalidRequest(f"the structural_tag type {quote(other)} is not supported")

    def _tag(self, tag: Format, begun: str = "") -> str:
        begin = self._literal(tag["begin"].removeprefix(begun))
        if tag["content"] == {"type": "any_text"}:
            return self._rule(f"{begin} {self._text_until(tag['end'])}")
        return self._rule(f"{begin} {self.write(tag['content'])} {self._literal(tag['end'])}")

    def _separated(self, part: Format) -> str:
        one = self._rule(" | ".join(map(self._tag, part["tags"])))
        more = (
            "" if part.get("stop_after_first") else f"({self._literal(part['separator'])} {one})*"
        )
        return self._rule(f"{one} {more}" if part.get("at_least_one") else f"({one} {more})?")

    def _triggered(self, part: Format) -> str:
        """With `at_least_one`, no text comes before the first tag."""
        tags, after_text = part["tags"], []
        for trigger in part["triggers"]:
            rests = [self._tag(each, trigger) for each in tags if each["begin"].startswith(trigger)]
            if not trigger or not rests:
                raise InvalidRequest(f"the structural_tag's trigger {quote(trigger)} begins no tag")
            after_text.append(f"{self._text_until(trigger)} ({' | '.join(rests)})")
        later = self._rule(" | ".join(after_text))
        rest = f"{later}* TEXT"
        if not part.get("at_least_one"):
            return self._rule(f"{later} | TEXT" if part.get("stop_after_first") else rest)
        first = self._rule(" | ".join(map(self._tag, tags)))
        return first if part.get("stop_after_first") else self._rule(f"{first} {rest}")

    def _text_until(self, end: str) -> str:
        """Any text, and then `end`."""
        before, *rest = self._specials.split(end)
        if not before:
            return f"TEXT {self._literal(end)}"
        if not rest:
            return self._rule(f"TEXT {json.dumps(end)}", "[lazy]")
        self.rules.append(f"{(name := f'TEXT_{len(self.rules)}')}: TEXT {json.dumps(before)}")
        return f"{name} {self._literal(end.removeprefix(before))}"

    def _literal(self, text: str) -> str:
        symbols = [
            f"<[{self._specials.ids[piece]}]>" if index % 2 else json.dumps(piece)
            for index, piece in enumerate(self._specials.split(text))
            if piece
        ]
        return " ".join(symbols)

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self.rules)}"
        self.rules.append(f"{name}{attributes}: {body}")
        return name
