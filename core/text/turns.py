"""Fitting a conversation to a template that lacks a system role, or wants roles to alternate."""

from collections.abc import Container
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from headrace.core.text.templates import Template

Turn = dict[str, Any]
"""A message, as a template takes it."""


@dataclass(frozen=True, slots=True)
class TurnRules:
    takes_text: bool
    """Whether a content may be a string, and not only a list of parts."""
    takes_first_system: bool
    takes_later_system: bool
    takes_repeated_roles: bool

    @classmethod
    def of(cls, template: Template, **variables: Any) -> Self:
        """Some templates refuse what they cannot show, and others drop it without a word."""

        def shown(*roles: str, as_parts: bool) -> list[bool]:
            # Digits, which a template that changes the case leaves as they are.
            turns = [{"role": role, "content": f"7041358{at}"} for at, role in enumerate(roles)]
            text = template.trial(_as_parts(turns) if as_parts else turns, **variables)
            return [each["content"] in text for each in turns]

        as_parts = not all(shown("user", as_parts=False)) and all(shown("user", as_parts=True))
        # Such a template drops the others for their place, and no other role would save them.
        only_first = shown("user", "assistant", "user", as_parts=as_parts) == [True, False, False]

        def takes(*roles: str) -> bool:
            found = shown(*roles, as_parts=as_parts)
            return found[0] if only_first else all(found)

        return cls(
            takes_text=not as_parts,
            takes_first_system=takes("system", "user"),
            takes_later_system=takes("user", "assistant", "system", "user"),
            takes_repeated_roles=takes("user", "user"),
        )

    def fit(self, turns: list[Turn]) -> list[Turn]:
        """What a template has no place for is said by the user, in the same order."""
        if not (self.takes_first_system and self.takes_later_system):
            turns = self._without_misplaced_system(merged(turns, ("system",)))
        if not self.takes_repeated_roles:
            turns = merged(turns, ("user", "assistant"))
        return turns if self.takes_text else _as_parts(turns)

    def _without_misplaced_system(self, turns: list[Turn]) -> list[Turn]:
        fitted: list[Turn] = []
        follows_system = False
        for at, turn in enumerate(turns):
            if follows_system and turn["role"] == "user":
                fitted[-1] = turn | {"content": joined(fitted[-1]["content"], turn["content"])}
                follows_system = False
                continue
            has_a_place = self.takes_later_system if at else self.takes_first_system
            follows_system = turn["role"] == "system" and not has_a_place
            fitted.append(turn | {"role": "user"} if follows_system else turn)
        return fitted


def joined(*texts: str, between: str = "\n\n") -> str:
    return between.join(filter(None, texts))


def merged(turns: list[Turn], roles: Container[str]) -> list[Turn]:
    """Neighbours that have one of these roles, and no tool calls, become one turn."""
    result = []
    for (role, has_calls), grouped in groupby(turns, lambda it: (it["role"], "tool_calls" in it)):
        alike = list(grouped)
        if role in roles and not has_calls:
            alike = [alike[-1] | {"content": joined(*(each["content"] for each in alike))}]
        result += alike
    return result


def with_system_text(turns: list[Turn], text: str) -> list[Turn]:
    if turns and turns[0]["role"] == "system":
        return [turns[0] | {"content": joined(turns[0]["content"], text)}, *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def _as_parts(turns: list[Turn]) -> list[Turn]:
    return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in turns]
