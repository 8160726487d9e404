"""A conversation, with its tools and variables, as the text that a model was trained on."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from headrace.core.config.texts import RESERVED_VARIABLES
from headrace.core.errors import InvalidRequest, SetupError
from headrace.core.requests import PLAIN_CHAT, ChatOptions, Message
from headrace.core.text.reasoning import Reasoning
from headrace.core.text.refusals import refusal_of
from headrace.core.text.specials import Spellings
from headrace.core.text.templates import DEFAULT, TOOL_USE, Template
from headrace.core.text.tokenizer import Tokenizer
from headrace.core.text.tool_prompts import ToolPrompts
from headrace.core.text.turns import Turn, TurnRules

_END_OF_FINAL = "5817790364204968"  # any text that a template leaves as it is


class Thought(enum.Enum):
    """Whether the answer to a prompt begins with reasoning."""

    NONE = enum.auto()
    POSSIBLE = enum.auto()
    EXPECTED = enum.auto()
    BEGUN = enum.auto()
    """The prompt itself holds the opening mark."""


@dataclass(slots=True)
class Rendered:
    marked: str
    """For `Spellings` to tokenize."""
    thought: Thought


class ChatTemplate:
    """Owns a model's templates, and what trial conversations have shown of them."""

    def __init__(
        self, sources: Mapping[str, str], tokenizer: Tokenizer, spellings: Spellings
    ) -> None:
        settings = tokenizer.settings
        named = {name: spellings.tagged(text) for name, text in settings.named.items()}
        unnamed = list(map(spellings.tagged, settings.unnamed))
        self._constants = {**named, "additional_special_tokens": unnamed}
        self._sources = sources
        self._spellings = spellings
        self._template = Template(sources[DEFAULT], self._constants, spellings)
        self._rules = TurnRules.of(self._template)
        self.reasoning = Reasoning.of(self._template, tokenizer)

    @cached_property
    def tools(self) -> ToolPrompts:
        return ToolPrompts.of(self._for_tools[0])

    def encode(self, messages: Sequence[Message]) -> list[int]:
        return self._spellings.encode(self.render(messages).marked)

    def render(
        self,
        messages: Sequence[Message],
        options: ChatOptions = PLAIN_CHAT,
        defaults: ChatOptions = PLAIN_CHAT,
    ) -> Rendered:
        """`defaults` are the config's, which `options` override."""
        try:
            is_plain = options is defaults is PLAIN_CHAT
            variables, reasons = ({}, None) if is_plain else self._variables(defaults, options)
            template, turns = self._turns(messages, options, variables)
            if options.continue_final_message:
                return self._continued(template, turns, variables, messages[-1])
            text = template.render(turns, variables)
        except RecursionError:
            raise InvalidRequest("the messages, tools or variables are nested too deeply") from None
        if self.reasoning.marks is None or not options.add_generation_prompt:
            return Rendered(text, Thought.NONE)
        if reasons is False:
            text = self.reasoning.turned_off(text)
        return Rendered(text, self._thought_after(text, reasons))

    @cached_property
    def _for_tools(self) -> tuple[Template, TurnRules]:
        if TOOL_USE not in self._sources:
            return self._template, self._rules
        try:
            template = Template(self._sources[TOOL_USE], self._constants, self._spellings)
        except SetupError as error:
            raise refusal_of("tools", f"tools need the template {TOOL_USE}, but {error}") from None
        return template, TurnRules.of(template, tools=[])

    def _variables(self, *layers: ChatOptions) -> tuple[dict[str, Any], bool | None]:
        """With whether the model is to reason, if that has been said."""
        switch, reasons = self.reasoning.switch, None
        variables: dict[str, Any] = {}
        for layer in layers:
            if layer.reasoning is not None:
                reasons = layer.reasoning
                variables |= {switch: reasons} if switch else {}
            if layer.variables:
                variables |= self._spellings.marked(dict(layer.variables))
        for name in RESERVED_VARIABLES if variables else ():
            if name in variables:
                problem = f"chat_template_kwargs may not hold {name}; it is a field of its own"
                raise refusal_of("chat_template_kwargs", problem)
        if switch in variables:
            reasons = bool(variables[switch])
        if not layers[-1].add_generation_prompt:
            variables["add_generation_prompt"] = False
        return variables, reasons

    def _turns(
        self, messages: Sequence[Message], options: ChatOptions, variables: dict[str, Any]
    ) -> tuple[Template, list[Turn]]:
        """It adds the tools to `variables`, if that is how the template takes them."""
        turns, spellings = cast(list[Turn], messages), self._spellings
        tools = options.tools if options.tools and options.tools.choice != "none" else None
        if not (tools or any("tool_calls" in each or each["role"] == "tool" for each in turns)):
            return self._template, self._rules.fit(spellings.marked_messages(turns))
        template, rules = self._for_tools
        turns = self.tools.history(turns, spellings)
        if tools:
            turns, offered = self.tools.offer(turns, tools, spellings)
            variables |= offered
        elif template is not self._template:
            variables["tools"] = []  # such a template counts on a list
        return template, rules.fit(turns)

    def _continued(
        self, template: Template, turns: list[Turn], variables: dict[str, Any], final: Message
    ) -> Rendered:
        """The prompt ends where the last message's content does."""
        *earlier, last = turns
        text = ""
        if isinstance(last["content"], str):
            tagged = [*earlier, last | {"content": f"{last['content']}{_END_OF_FINAL} "}]
            text = template.render(tagged, variables | {"add_generation_prompt": False})
        before, found, after = text.rpartition(_END_OF_FINAL)
        if not found:
            problem = "continue_final_message is set, but the template leaves that message out"
            raise refusal_of("continue_final_message", problem)
        marks = self.reasoning.marks
        is_open = marks and marks.is_open_in(final["content"])
        # A template that trims the tag's space would have trimmed the message's own.
        kept = before if after.startswith(" ") else before.rstrip()
        return Rendered(kept, Thought.BEGUN if is_open else Thought.NONE)

    def _thought_after(self, prompt: str, reasons: bool | None) -> Thought:
        reasoning = self.reasoning
        assert reasoning.marks
        if prompt.rstrip().endswith(reasoning.marks.opener):
            return Thought.BEGUN
        if reasoning.has_ended_in(prompt):
            return Thought.NONE
        is_on = reasoning.is_on_by_default if reasons is None else reasons
        return Thought.EXPECTED if is_on else Thought.POSSIBLE
