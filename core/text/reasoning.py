"""How a model marks its reasoning, and how its template turns that on and off."""

from dataclasses import dataclass, replace
from typing import Self

from headrace.core.text.templates import Template
from headrace.core.text.tokenizer import Tokenizer

GAP = "\n\n"
"""Between the end of reasoning and the answer."""

_SWITCHES = ("enable_thinking", "thinking")
_AROUND_ANSWER = ("<response>", "</response>")  # Granite 3.3's


@dataclass(frozen=True, slots=True)
class Marks:
    opener: str
    closer: str
    around_answer: tuple[str, ...] = ()
    """The two marks, if any, that enclose the answer after it."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, self.closer, *self.around_answer)

    def is_open_in(self, text: str) -> bool:
        return text.rfind(self.opener) > text.rfind(self.closer)


_MARKS = (
    Marks("<think>", "</think>"),
    Marks("[THINK]", "[/THINK]"),
    Marks("Here is my thought process:", "Here is my response:"),
)


@dataclass(frozen=True, slots=True)
class Reasoning:
    marks: Marks | None
    """None for a model that does not reason, or not in a way that we know."""
    template_has_marks: bool
    switch: str | None
    """The template's variable that turns reasoning on and off."""
    is_on_by_default: bool

    @classmethod
    def of(cls, template: Template, tokenizer: Tokenizer) -> Self:
        asking = [{"role": "user", "content": "Hello"}]
        written = next((each for each in _MARKS if each.closer in template.source), None)
        known = (each for each in _MARKS if tokenizer.token_id(each.closer) is not None)
        marks = written or next(known, None)
        if marks and all(each in template.source for each in _AROUND_ANSWER):
            marks = replace(marks, around_answer=_AROUND_ANSWER)
        for switch in _SWITCHES:
            on, off = (template.trial(asking, **{switch: value}) for value in (True, False))
            if on != off:
                return cls(marks, bool(written), switch, template.trial(asking) == on)
        return cls(marks, bool(written), None, is_on_by_default=False)

    def turned_off(self, prompt: str) -> str:
        """A template with no switch is given reasoning that is empty."""
        if self.marks is None:
            return prompt
        if prompt.rstrip().endswith(self.marks.opener):
            return prompt + "\n" + self.marks.closer + GAP
        if self.template_has_marks and not self.switch and not self.has_ended_in(prompt):
            return prompt + self.marks.opener + GAP + self.marks.closer + GAP
        return prompt

    def has_ended_in(self, prompt: str) -> bool:
        return bool(self.marks and prompt.rstrip().endswith(self.marks.closer))
