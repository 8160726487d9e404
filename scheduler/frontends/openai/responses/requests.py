"""A request for a response, as the body of a chat."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from headrace.scheduler.frontends.openai.conversations import Effort
from headrace.scheduler.frontends.openai.generation import Length
from headrace.scheduler.frontends.openai.requests import Json, Strict, read_body, refusal

NO_STATE = "the gateway stores no responses; send the earlier items in `input`"

_NEED_STATE = ("previous_response_id", "conversation", "background", "store", "prompt")
_AS_IN_A_CHAT = (
    *("model", "stream", "temperature", "top_p", "parallel_tool_calls", "user"),
    *("safety_identifier", "service_tier", "prompt_cache_key", "prompt_cache_retention"),
    # As vLLM has them.
    *("top_k", "min_p", "seed", "stop", "logit_bias", "ignore_eos", "chat_template_kwargs"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


class _Part(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


_Text = str | Annotated[list[_Part], Field(fail_fast=True)]


class _Said(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Text


class _Reasoning(BaseModel):
    content: _Text | None = None
    summary: _Text = ""
    encrypted_content: Literal[""] | None = None


class _Call(BaseModel):
    call_id: str
    name: str
    arguments: str


class _Result(BaseModel):
    call_id: Annotated[str, Field(min_length=1)]
    output: _Text


def _kind_of(item: Any) -> str:
    return f"_{item.get('type') or 'message'}" if isinstance(item, dict) else ""


_Item = Annotated[
    Annotated[_Said, Tag("_message")]
    | Annotated[_Reasoning, Tag("_reasoning")]
    | Annotated[_Call, Tag("_function_call")]
    | Annotated[_Result, Tag("_function_call_output")],
    Discriminator(
        _kind_of,
        custom_error_type="item",
        custom_error_message=(
            "its type must be message, reasoning, function_call or function_call_output; "
            "an item_reference would need stored state"
        ),
    ),
]


class _Tool(Strict):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @property
    def in_a_chat(self) -> Json:
        function = {name: value for name, value in self if value is not None}
        return {"type": function.pop("type"), "function": function}


class _AllowedTools(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[_Tool], Field(fail_fast=True)]


class _Format(Strict):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class _TextOptions(Strict):
    format: _Format | None = None
    verbosity: Literal["medium"] | None = None


class _ReasoningOptions(Strict):
    effort: Effort | None = None
    summary: Literal["auto"] | None = None
    """The reasoning itself is given, and never a summary."""


class _Request(Strict):
    input: str | Annotated[list[_Item], Field(min_length=1, fail_fast=True)]
    instructions: str = ""
    max_output_tokens: Length | None = None
    tools: Annotated[list[_Tool], Field(fail_fast=True)] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool | _AllowedTools | None = None
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    truncation: Literal["disabled"] = "disabled"
    include: Annotated[list[Literal["reasoning.encrypted_content"]], Field(fail_fast=True)] = []
    """Reasoning is given in the clear, and can be sent back as it is."""
    stream_options: dict[str, bool | None] = {}


def as_chat(body: Json) -> Json:
    if name := next(filter(body.get, _NEED_STATE), None):
        raise refusal(name, f" is not supported: {NO_STATE}")
    own = {key: each for key, each in body.items() if key not in (*_AS_IN_A_CHAT, *_NEED_STATE)}
    given = read_body(_Request, own)
    chat = {key: body.get(key) for key in _AS_IN_A_CHAT} | {
        "messages": _messages(given),
        "max_completion_tokens": given.max_output_tokens,
        "tools": [each.in_a_chat for each in given.tools] or None,
        "tool_choice": _tool_choice(given),
        "response_format": _response_format(given.text.format),
        "reasoning_effort": given.reasoning.effort,
    }
    return {key: value for key, value in chat.items() if value is not None}


def _messages(given: _Request) -> list[Json]:
    """An assistant's turn is several items here, and one message in a chat."""
    messages: list[Json] = []
    if given.instructions:
        messages.append({"role": "system", "content": given.instructions})
    if isinstance(given.input, str):
        return [*messages, {"role": "user", "content": given.input}]

    def turn(unless_it_has: str = "") -> Json:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(unless_it_has):
            messages.append({"role": "assistant", "content": None})
        return messages[-1]

    for item in given.input:
        if isinstance(item, _Result):
            said = {"tool_call_id": item.call_id, "content": _joined(item.output)}
            messages.append({"role": "tool"} | said)
        elif isinstance(item, _Call):
            function = {"name": item.name, "arguments": item.arguments}
            call = {"id": item.call_id, "type": "function", "function": function}
            turn().setdefault("tool_calls", []).append(call)
        elif isinstance(item, _Reasoning):
            turn("content")["reasoning_content"] = _joined(item.content or item.summary)
        elif item.role == "assistant":
            turn("content")["content"] = _joined(item.content)
        else:
            role = "system" if item.role == "developer" else item.role
            messages.append({"role": role, "content": _joined(item.content)})
    return messages


def _joined(text: str | list[_Part]) -> str:
    return text if isinstance(text, str) else "\n".join(part.text for part in text)


def _tool_choice(given: _Request) -> str | Json | None:
    choice = given.tool_choice
    if isinstance(choice, _AllowedTools):
        allowed = {"mode": choice.mode, "tools": [each.in_a_chat for each in choice.tools]}
        return {"type": choice.type, "allowed_tools": allowed}
    return choice.in_a_chat if isinstance(choice, _Tool) else choice


def _response_format(given: _Format | None) -> Json | None:
    if given is None or given.type == "text":
        return None
    if given.type == "json_object":
        return {"type": given.type}
    named = {"name": given.name or "answer", "description": given.description}
    schema = named | {"schema": given.schema_, "strict": given.strict}
    stated = {key: value for key, value in schema.items() if value is not None}
    return {"type": given.type, "json_schema": stated}
