"""How each family writes tool calls, and how a chat template shows its family."""

import hashlib
import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_SHORT_ID_CHARS = 9
_SHORT_ID = re.compile(f"[A-Za-z0-9]{{{_SHORT_ID_CHARS}}}")


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """A call is a JSON object with a name and arguments, unless `name_ends` says otherwise."""

    name: str
    sign: str
    """A template that holds this text has the format."""
    openers: tuple[str, ...]
    """Each begins a call, or a list of them. We write the first."""
    closer: str = ""
    padding: str = ""
    """Inside the opener and the closer."""
    is_list: bool = False
    """All of a turn's calls are one JSON list."""
    may_be_list: bool = False
    """The model is told that it may write several calls as one list."""
    may_be_bare: bool = False
    """An answer may also begin with a call that has no opener."""
    needs_opener: bool = True
    """Whether the model was trained to write one before JSON."""
    name_ends: tuple[str, ...] = ()
    """The call is its name, one of these, and its arguments. The last comes right before those."""
    arguments_key: str = "arguments"
    has_parallel_calls: bool = True
    has_short_ids: bool = False
    tools_in_system_message: bool = False
    """The template takes the tools as JSON in that message's `tools`, and not as a variable."""
    result_role: str = "tool"

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.openers, self.closer, *self.name_ends)))

    def lead_in(self, *, as_list: bool) -> str:
        """What the model would write before one call as JSON, or before a list of calls."""
        is_native = as_list == self.is_list and not self.name_ends and self.needs_opener
        return self.openers[0] + self.padding if is_native else ""

    def write(self, functions: Sequence[dict[str, Any]]) -> str:
        """For a history whose template does not show calls. Each has a name and arguments."""
        calls = [
            {"name": each["name"], self.arguments_key: each["arguments"]} for each in functions
        ]
        values: list[Any] = [calls] if self.is_list else calls
        opening, closing = self.openers[0] + self.padding, self.padding + self.closer
        return "\n".join(
            opening + json.dumps(each, ensure_ascii=False) + closing for each in values
        )

    def new_id(self) -> str:
        return self.fitting_id(f"call_{secrets.token_hex(12)}")

    def fitting_id(self, call_id: str) -> str:
        """Mistral's templates refuse any id but one of nine letters and digits."""
        if not self.has_short_ids or _SHORT_ID.fullmatch(call_id):
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:_SHORT_ID_CHARS]


FORMATS = (
    ToolFormat(
        "mistral",
        sign="[ARGS]",
        openers=("[TOOL_CALLS]",),
        name_ends=("[CALL_ID]", "[ARGS]"),
        has_short_ids=True,
    ),
    ToolFormat(
        "older mistral",
        sign="[TOOL_CALLS]",
        openers=("[TOOL_CALLS]",),
        is_list=True,
        has_short_ids=True,
    ),
    ToolFormat(
        "phi",
        sign="<|tool|>",
        openers=("<|tool_call|>", "functools"),
        closer="<|/tool_call|>",
        is_list=True,
        may_be_bare=True,
        tools_in_system_message=True,
        result_role="tool_response",
    ),
    ToolFormat(
        "granite",
        sign="<|tool_call|>",
        openers=("<|tool_call|>", "<tool_call>"),
        is_list=True,
        may_be_bare=True,
    ),
    ToolFormat(
        "hermes", sign="<tool_call>", openers=("<tool_call>",), closer="</tool_call>", padding="\n"
    ),
    ToolFormat(
        "llama",
        sign="ipython",
        openers=("<|python_tag|>",),
        may_be_bare=True,
        needs_opener=False,
        arguments_key="parameters",
        has_parallel_calls=False,
    ),
)
"""The first whose sign a template has is its format."""

GENERIC = ToolFormat(
    "generic",
    sign="",
    openers=("<tool_call>",),
    closer="</tool_call>",
    padding="\n",
    may_be_list=True,
    may_be_bare=True,
)
"""For any other template. We describe the tools to the model ourselves."""
