"""Showing a model its tools, and the calls and results so far, whatever its template can do."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

from headrace.core.requests import Tools
from headrace.core.text.specials import Spellings
from headrace.core.text.templates import Template
from headrace.core.text.tool_formats import FORMATS, GENERIC, ToolFormat
from headrace.core.text.turns import Turn, joined, merged, with_system_text

_INSTRUCTIONS = """\
You can call these functions. Each is described in JSON, with a schema of its arguments.

{functions}

To call one, write its name and its arguments like this, and then wait for the result:
<tool_call>
{{"name": "NAME", "arguments": {{"KEY": "VALUE"}}}}
</tool_call>
{rule} Each result comes back between <tool_response> and </tool_response>."""

_TRIAL_ID = "trial0001"
_TRIAL_RESULT = "70413580"  # digits have no case for a template to change
_TRIAL_PROPERTIES = {"trial_key": {"type": "string", "description": "A key."}}
_TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "trial_tool",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": _TRIAL_PROPERTIES, "required": []},
    },
}
_TRIAL_FUNCTION = {"name": "trial_tool", "arguments": {"trial_key": "trial_value"}}
_TRIAL_CALL = {"id": _TRIAL_ID, "type": "function", "function": _TRIAL_FUNCTION}
_TRIAL_ARGUMENTS = re.compile(r'"trial_key":\s*"trial_value"')


@dataclass(frozen=True, slots=True)
class ToolPrompts:
    """What one template does with tools. We write the rest into the messages ourselves."""

    format: ToolFormat
    shows_calls: bool = False
    shows_parallel_calls: bool = False
    shows_results: bool = False

    @classmethod
    def of(cls, template: Template) -> Self:
        """The template's text names a format, and trial conversations show what it renders."""
        found = next((each for each in FORMATS if each.sign in template.source), GENERIC)
        asking = {"role": "user", "content": "Hello"}
        result = {"role": found.result_role, "content": _TRIAL_RESULT, "tool_call_id": _TRIAL_ID}

        def trial(calls: int) -> str:
            calling = {"role": "assistant", "content": "", "tool_calls": [_TRIAL_CALL] * calls}
            return template.trial([asking, calling, *[result] * calls], tools=[_TRIAL_TOOL])

        shows_tools = "trial_tool" in template.trial([asking], tools=[_TRIAL_TOOL])
        one, two = trial(1), trial(2)
        shows_calls = "trial_value" in one
        is_json = not shows_calls or _TRIAL_ARGUMENTS.search(one)
        if found is GENERIC or not (is_json and (shows_tools or found.tools_in_system_message)):
            return cls(GENERIC)
        return cls(found, shows_calls, two.count("trial_value") == 2, _TRIAL_RESULT in one)

    def history(self, turns: list[Turn], spellings: Spellings) -> list[Turn]:
        """`turns` are as the client sent them. Those that come back are marked."""
        turns = spellings.marked([self._parsed(each) for each in turns])
        if self.shows_calls and not self.shows_parallel_calls:
            turns = _one_call_a_turn(turns)
        if not self.shows_calls:
            turns = [self._with_calls_as_text(each, spellings) for each in turns]
        if not self.shows_results:
            turns = _results_as_user(turns, spellings)
        role = self.format.result_role
        return [each | {"role": role} if each["role"] == "tool" else each for each in turns]

    def offer(
        self, turns: list[Turn], tools: Tools, spellings: Spellings
    ) -> tuple[list[Turn], dict[str, Any]]:
        """The turns and the variables that show the model its tools."""
        definitions = spellings.marked(tools.definitions)
        functions = [each["function"] for each in definitions]
        if self.format is GENERIC:
            listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in functions)
            text = _INSTRUCTIONS.format(functions=listed, rule=_rule(tools))
            return with_system_text(turns, spellings.tagged(text)), {}
        if self.format.tools_in_system_message:
            system, *rest = with_system_text(turns, "")
            return [system | {"tools": json.dumps(functions, ensure_ascii=False)}, *rest], {}
        return turns, {"tools": definitions}

    def _parsed(self, turn: Turn) -> Turn:
        """Templates take arguments as values, and not as JSON."""
        fit = self.format.fitting_id
        turn = dict(turn)
        if "tool_call_id" in turn:
            turn["tool_call_id"] = fit(turn["tool_call_id"])
        if calls := turn.pop("tool_calls", None):
            turn["tool_calls"] = [
                call | {"id": fit(call["id"]), "function": _with_values(call["function"])}
                for call in calls
            ]
        return turn

    def _with_calls_as_text(self, turn: Turn, spellings: Spellings) -> Turn:
        if "tool_calls" not in turn:
            return turn
        rest = {key: value for key, value in turn.items() if key != "tool_calls"}
        calls = self.format.write([call["function"] for call in turn["tool_calls"]])
        return rest | {"content": joined(turn["content"], spellings.tagged(calls), between="\n")}


def _rule(tools: Tools) -> str:
    if tools.named:
        return f"Now you must call {tools.named}."
    several = "For several calls, write a JSON list of them there. " if tools.parallel else ""
    if tools.choice == "required":
        return f"{several}Now you must call a function."
    return f"{several}If you need none, answer in plain words."


def _with_values(function: dict[str, Any]) -> dict[str, Any]:
    """A model may have written broken JSON, which its client then sends back."""
    try:
        arguments = json.loads(function["arguments"].strip() or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # an escape may be half a character
    except (ValueError, RecursionError):
        arguments = function["arguments"]
    return {"name": function["name"], "arguments": arguments}


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each later call of a turn moves to just before its result."""
    answered = {each.get("tool_call_id") for each in turns}
    waiting: dict[str, Turn] = {}
    spread = []
    for turn in turns:
        if turn.get("tool_call_id") in waiting:
            spread.append(waiting.pop(turn["tool_call_id"]))
        calls = turn.get("tool_calls", [])
        spread.append(turn | {"tool_calls": calls[:1]} if calls else turn)
        for call in calls[1:]:
            alone = {"role": "assistant", "content": "", "tool_calls": [call]}
            if call["id"] in answered and call["id"] not in waiting:
                waiting[call["id"]] = alone
            else:
                spread.append(alone)
    return spread


def _results_as_user(turns: list[Turn], spellings: Spellings) -> list[Turn]:
    def wrapped(turn: Turn) -> Turn:
        content = f"<tool_response>\n{turn['content']}\n</tool_response>"
        return {"role": "tool", "content": spellings.tagged(content)}

    turns = merged([wrapped(each) if each["role"] == "tool" else each for each in turns], ("tool",))
    return [each | {"role": "user"} if each["role"] == "tool" else each for each in turns]
