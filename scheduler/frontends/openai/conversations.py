"""The fields of a chat that decide its prompt: messages, tools and the template's variables."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from headrace.core.requests import PLAIN_CHAT, ChatOptions, Message, ToolCall, Tools
from headrace.scheduler.frontends.openai.requests import Json, Strict, refusal

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_OPTIONS = frozenset(
    {
        "add_generation_prompt",
        "chat_template_kwargs",
        "continue_final_message",
        "documents",
        "reasoning_effort",
        "tool_choice",
        "tools",
    }
)


class _Part(Strict):
    type: Literal["text"]
    text: str


class _Called(BaseModel):
    name: str
    arguments: str


class _Call(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: _Called


class _Message(BaseModel):
    """Clients send an answer back with all its fields, so those that say nothing are let pass."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[_Part], Field(fail_fast=True)] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[_Call], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class _Function(Strict):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Strict):
    type: Literal["function"]
    function: _Function


class _Allowed(Strict):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_Tool], Field(min_length=1, fail_fast=True)]


class _AllowedTools(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class Conversation(Strict):
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    tools: Annotated[list[_Tool], Field(fail_fast=True)] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | _AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    # As vLLM has them.
    chat_template_kwargs: Json | None = None
    documents: Annotated[list[Json], Field(fail_fast=True)] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def read_messages(self) -> tuple[Message, ...]:
        return tuple(map(_read_message, self.messages, range(len(self.messages))))

    def read_options(self) -> ChatOptions:
        if _OPTIONS.isdisjoint(self.model_fields_set):
            return PLAIN_CHAT
        named: Json = {"documents": self.documents, "reasoning_effort": self.reasoning_effort}
        variables = {name: value for name, value in named.items() if value}
        return ChatOptions(
            tools=self._read_tools(),
            variables=variables | (self.chat_template_kwargs or {}),
            reasoning=self.reasoning_effort != "none" if self.reasoning_effort else None,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )

    def _read_tools(self) -> Tools | None:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if not self.tools:
            if choice not in ("none", "auto"):
                raise refusal("tool_choice", " needs tools")
            return None
        if isinstance(choice, _Tool):
            return Tools(_definitions(self.tools), "required", choice.function.name, parallel)
        if isinstance(choice, str):
            return Tools(_definitions(self.tools), choice, parallel=parallel)
        names = {each.function.name for each in choice.allowed_tools.tools}
        allowed = [each for each in self.tools if each.function.name in names]
        if len(allowed) < len(names):
            raise refusal("tool_choice", " allows a function that is not among the tools")
        return Tools(_definitions(allowed), choice.allowed_tools.mode, parallel=parallel)


def _definitions(tools: list[_Tool]) -> tuple[Json, ...]:
    def defined(function: _Function) -> Json:
        return {name: value for name, value in function if value is not None}

    return tuple({"type": "function", "function": defined(each.function)} for each in tools)


def _read_message(given: _Message, index: int) -> Message:
    content = given.content
    if content is None and given.role != "assistant":
        raise refusal(f"messages.{index}.content", " is required")
    if isinstance(content, list):
        content = "\n".join(part.text for part in content)
    role = "system" if given.role == "developer" else given.role
    message = Message(role=role, content=content or given.refusal or "")
    if role == "tool" and not given.tool_call_id:
        raise refusal(f"messages.{index}.tool_call_id", " is required")
    if given.name:
        message["name"] = given.name
    if reasoning := given.reasoning_content or given.reasoning:
        message["reasoning_content"] = reasoning
    if given.tool_calls:
        message["tool_calls"] = list(map(_read_call, given.tool_calls))
    if given.tool_call_id:
        message["tool_call_id"] = given.tool_call_id
    return message


def _read_call(call: _Call) -> ToolCall:
    function = call.function
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": function.name, "arguments": function.arguments},
    }
