"""Checking a request's tools, and the JSON Schema that makes a call of them valid.

A plain schema is the one kind of guide that every runtime takes. So a constrained call is written
as JSON, whatever the model's own format, and the prompt ends with the format's opener.
"""

import json
import re
from typing import Any

from headrace.core.errors import quote, suggest
from headrace.core.requests import MAX_GUIDE_CHARS, Guide, Tools
from headrace.core.text.refusals import refusal_of
from headrace.core.text.tool_formats import ToolFormat

MAX_TOOLS = 256
MAX_REQUIRED_CALLS = 16
"""In one answer. A small model may otherwise repeat a call until its context is full."""
NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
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
    definitions, calls = {}, []
    try:
        for at, function in enumerate(functions):
            if tools.named in (None, function["name"]):
                definitions[f"tool{at}"] = _as_definition(_arguments(function), f"tool{at}")
                calls.append(_call(function["name"], format.arguments_key, f"tool{at}"))
        definitions["call"] = {"anyOf": calls}
        schema = _one_or_more(_reference("call"), tools, format)
        if or_else:
            definitions["answer"] = _as_definition(_schema_of(or_else), "answer")
            schema = {"anyOf": [_reference("answer"), schema]}
        text = json.dumps(schema | {"$defs": definitions}, ensure_ascii=False)
    except RecursionError:
        raise refusal_of("tools", "the schemas of tools are nested too deeply") from None
    if len(text) > MAX_GUIDE_CHARS:
        problem = f"the schemas of constrained tools may have up to {MAX_GUIDE_CHARS} characters"
        raise refusal_of("tools", problem)
    return Guide("json_schema", text)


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
        return {"type": "object", "additionalProperties": True}
    if guide.kind != "json_schema":
        problem = f"tools cannot be offered beside a {guide.kind}; set tool_choice to none"
        raise refusal_of("tools", problem)
    try:
        return json.loads(guide.text)
    except ValueError:
        raise refusal_of("response_format", "the schema is not valid JSON") from None


def _as_definition(schema: Any, definition: str) -> Any:
    """A schema whose references hold once it is one of another schema's definitions."""
    if isinstance(schema, dict):
        schema = {key: value for key, value in schema.items() if key not in ("$id", "$schema")}
    return _moved(schema, definition)


def _moved(schema: Any, definition: str) -> Any:
    if isinstance(schema, list):
        return [_moved(each, definition) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved: dict[str, Any] = {}
    for key, value in schema.items():
        if key == "$ref" and isinstance(value, str) and value.partition("/")[0] == "#":
            moved[key] = f"#/$defs/{definition}{value[1:]}"
        elif key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            moved[key] = {name: _moved(each, definition) for name, each in value.items()}
        else:
            moved[key] = value if key in _DATA else _moved(value, definition)
    return moved
