"""Checking a request's tools, and the guides that make a call of them valid.

A plain schema is the one kind of guide that every runtime takes. So a required call is written
as JSON, whatever the model's own format, and the prompt ends with the format's opener. A call that
the model is free to make or not needs a structural tag, which is in the model's own format.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from headrace.core.errors import quote, suggest
from headrace.core.guides.schemas import Schema, rewritten
from headrace.core.requests import MAX_GUIDE_CHARS, Guide, GuideKind, Tools
from headrace.core.text.refusals import refusal_of
from headrace.core.text.tool_formats import ToolFormat

MAX_TOOLS = 256
MAX_REQUIRED_CALLS = 16
"""In one answer. A small model may otherwise repeat a call until its context is full."""
NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")

_ANY_OBJECT = {"type": "object", "additionalProperties": True}
_ADD_PROPERTIES = {"allOf", "anyOf", "oneOf", "$ref", "if", "patternProperties", "minProperties"}


def checked_names(tools: Tools) -> frozenset[str]:
    if len(tools.definitions) > MAX_TOOLS:
        raise refusal_of("tools", f"tools may have up to {MAX_TOOLS} functions")
    names: set[str] = set()
    for at, tool in enumerate(tools.definitions):
        function = tool.get("function")
        name = function.get("name") if isinstance(function, dict) else None
        if not (function and isinstance(name, str) and NAME.fullmatch(name)):
            rule = "up to 128 letters, digits and the signs _ . : / -"
            raise refusal_of("tools", f"tools.{at}.function.name must be {rule}")
        if name in names:
            raise refusal_of("tools", f"tools has two functions named {quote(name)}")
        if not isinstance(function.get("parameters") or {}, dict):
            raise refusal_of("tools", f"tools.{at}.function.parameters must be a JSON Schema")
        names.add(name)
    if tools.named is not None and tools.named not in names:
        problem = f"tool_choice names {quote(tools.named)}, which tools lacks"
        raise refusal_of("tool_choice", f"{problem}; {suggest(tools.named, names)}")
    if tools.choice == "required" and not names:
        raise refusal_of("tool_choice", "tool_choice is required, but there are no tools")
    return frozenset(names)


def calls_as_list(tools: Tools, format: ToolFormat) -> bool:
    """Whether the guide leaves no way to write a call but in a list."""
    return format.is_list or (_most_calls(tools, format) > 1 and not format.may_be_list)


def calls_guide(tools: Tools, format: ToolFormat, or_else: Guide | None = None) -> Guide:
    """Allows only calls of the tools, or else an answer that follows the given guide."""
    functions = [each["function"] for each in tools.definitions]
    arguments = {
        each["name"]: _arguments(each) for each in functions if tools.named in (None, each["name"])
    }
    with _refusing_depth():
        definitions = _call_definitions(arguments, format)
        schema = _one_or_more(_reference("call"), tools, format)
        if or_else:
            definitions["answer"] = _as_definition(_schema_of(or_else), "answer")
            schema = {"anyOf": [_reference("answer"), schema]}
        return _guide("json_schema", schema | {"$defs": definitions})


def has_strict_tools(tools: Tools) -> bool:
    return any(each["function"].get("strict") for each in tools.definitions)


def without_strict(tools: Tools) -> Tools:
    lax = (each | {"function": each["function"] | {"strict": False}} for each in tools.definitions)
    return replace(tools, definitions=tuple(lax))


def strict_guide(tools: Tools, format: ToolFormat) -> Guide:
    """Allows any text. A call, once it has begun, is whole and fits its strict function."""
    functions = [each["function"] for each in tools.definitions]
    strict = {each["name"]: _arguments(each) for each in functions if each.get("strict")}
    arguments = {each["name"]: strict.get(each["name"], _ANY_OBJECT) for each in functions}
    with _refusing_depth():
        tags, triggers = _tags_after_opener(arguments, format), [format.openers[0]]
        for name, schema in strict.items() if format.may_be_bare else ():
            triggers.append(trigger := f'{{"name": "{name}",')
            tags.append(_tag(f'{trigger} "{format.arguments_key}": ', schema, "}"))
        whole = {"type": "triggered_tags", "triggers": triggers, "tags": tags}
        return _guide("structural_tag", {"type": "structural_tag", "format": whole})


def _tags_after_opener(arguments: dict[str, Schema], format: ToolFormat) -> list[Schema]:
    opening = format.openers[0] + format.padding
    if format.name_ends:
        ending = format.name_ends[-1]
        return [_tag(opening + name + ending, each, "") for name, each in arguments.items()]
    call = _reference("call")
    listed = {"type": "array", "items": call, "minItems": 1}
    cases = [call, listed] if format.may_be_list else [call]
    schema: Schema = listed if format.is_list else {"anyOf": cases}
    schema |= {"$defs": _call_definitions(arguments, format)}
    return [_tag(opening, schema, format.padding + format.closer)]


def _tag(begin: str, schema: Schema, end: str) -> Schema:
    content = {"type": "json_schema", "json_schema": schema}
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _call_definitions(arguments: dict[str, Schema], format: ToolFormat) -> Schema:
    """The one named `call` allows a call of any of these functions."""
    definitions, calls = {}, []
    for at, (name, schema) in enumerate(arguments.items()):
        definitions[f"tool{at}"] = _as_definition(schema, f"tool{at}")
        calls.append(_call(name, format.arguments_key, f"tool{at}"))
    return definitions | {"call": {"anyOf": calls}}


def _guide(kind: GuideKind, value: Schema) -> Guide:
    if len(text := json.dumps(value, ensure_ascii=False)) > MAX_GUIDE_CHARS:
        problem = f"the schemas of constrained tools may have up to {MAX_GUIDE_CHARS} characters"
        raise refusal_of("tools", problem)
    return Guide(kind, text)


@contextmanager
def _refusing_depth() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise refusal_of("tools", "the schemas of tools are nested too deeply") from None


def _one_or_more(call: dict[str, Any], tools: Tools, format: ToolFormat) -> dict[str, Any]:
    most = _most_calls(tools, format)
    listed = {"type": "array", "items": call, "minItems": 1, "maxItems": most}
    if calls_as_list(tools, format):
        return listed
    return {"anyOf": [call, listed] if most > 1 else [call]}


def _most_calls(tools: Tools, format: ToolFormat) -> int:
    is_parallel = tools.parallel and format.has_parallel_calls and not tools.named
    return MAX_REQUIRED_CALLS if is_parallel else 1


def _call(name: str, arguments_key: str, definition: str) -> dict[str, Any]:
    properties = {"name": {"type": "string", "enum": [name]}, arguments_key: _reference(definition)}
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _reference(definition: str) -> dict[str, str]:
    return {"$ref": f"#/$defs/{definition}"}


def _arguments(function: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema allows keys that it does not list, but a function would fail on them."""
    schema: dict[str, Any] = function.get("parameters") or {"properties": {}}
    if schema.get("type", "object") != "object":
        problem = f"the parameters of {quote(function['name'])} must have the type object"
        raise refusal_of("tools", problem)
    if not _ADD_PROPERTIES.isdisjoint(schema):
        return schema
    listed, required = schema.get("properties"), schema.get("required", [])
    lists_all = (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(each, str) and each in listed for each in required)
    )
    return {"type": "object"} | ({"additionalProperties": False} if lists_all else {}) | schema


def _schema_of(guide: Guide) -> Any:
    if guide.kind == "json":
        return _ANY_OBJECT
    if guide.kind != "json_schema":
        problem = f"tools cannot be offered beside a {guide.kind}; set tool_choice to none"
        raise refusal_of("tools", problem)
    try:
        return json.loads(guide.text)
    except ValueError:
        raise refusal_of("response_format", "the schema is not valid JSON") from None


def _as_definition(schema: Any, definition: str) -> Any:
    """A schema whose references hold once it is one of another schema's definitions."""

    def moved(part: Schema) -> Schema:
        reference = part.get("$ref")
        if isinstance(reference, str) and reference.partition("/")[0] == "#":
            part["$ref"] = f"#/$defs/{definition}{reference[1:]}"
        return part

    if isinstance(schema, dict):
        schema = {key: value for key, value in schema.items() if key not in ("$id", "$schema")}
    return rewritten(schema, moved)
