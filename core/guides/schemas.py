"""JSON schemas as llguidance takes them."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from headrace.core.errors import InvalidRequest

# One space, or one indented line. Given more, a small model may write blanks until it is cut off.
_OPTIONS = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,20}"}

_MAX_OBJECTS = 2000
_MAX_PROPERTIES = 2000  # the time to compile grows with the square of an object's properties
# llguidance follows references by recursion, and a long enough chain would end the process.
_MAX_REFERENCE_DEPTHS = 1000
_MAX_EXACT_INTEGER = 2**53  # llguidance holds numbers as floats

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
# pydantic writes these. The first kind says how a string is used, and allows any.
_FORMATS_OF_ANY_STRING = ("binary", "password", "path", "file-path", "directory-path")
_UUID_FORMATS = tuple(f"uuid{version}" for version in range(1, 9))
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"

Schema = dict[str, Any]


def load_json(kind: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the {kind} is not valid JSON: {error}") from None


def schema_rule(schema: Any) -> str:
    """The body of a Lark rule."""
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise InvalidRequest("a json_schema must be an object")
    if "x-guidance" in schema:  # it could tell llguidance to skip what it cannot enforce
        raise InvalidRequest("the json_schema keyword x-guidance is not supported")
    _check_size(schema)
    schema = rewritten(schema, _enforceable) | {"x-guidance": _OPTIONS}
    return "%json " + json.dumps(schema, ensure_ascii=False)


def rewritten(value: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy in which `change` has been applied to each schema, but not to data or to names."""
    if isinstance(value, list):
        return [rewritten(each, change) for each in value]
    if not isinstance(value, dict):
        return value
    schema = dict(value)
    for key, part in value.items():
        if key in _MAPS_OF_SCHEMAS and isinstance(part, dict):
            schema[key] = {name: rewritten(each, change) for name, each in part.items()}
        elif key not in _DATA:
            schema[key] = rewritten(part, change)
    return change(schema)


def objects_in(value: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each JSON object with its depth, shallowest first."""
    level, depth = [value], 0
    while level:
        yield from ((depth, each) for each in level if isinstance(each, dict))
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for some in members for each in some if isinstance(each, dict | list)]
        depth += 1


def _enforceable(schema: Schema) -> Schema:
    """llguidance refuses some keywords even where, as zod and pydantic use them, it could cope."""
    _check_numbers([schema.get("const"), schema.get("enum")])
    if schema.get("propertyNames") == {"type": "string"}:
        del schema["propertyNames"]
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if isinstance(cases := schema.get("anyOf"), list):
        schema["anyOf"] = [False if each == {"not": {}} else each for each in cases]
    if schema.get("format") in _FORMATS_OF_ANY_STRING:
        del schema["format"]
    if schema.get("format") in _UUID_FORMATS and "pattern" not in schema:
        schema["pattern"] = _UUID % schema.pop("format")[-1]
    return schema


def _check_numbers(data: Any) -> None:
    if isinstance(data, dict | list):
        for each in data.values() if isinstance(data, dict) else data:
            _check_numbers(each)
    elif isinstance(data, int) and abs(data) > _MAX_EXACT_INTEGER:
        raise InvalidRequest("a json_schema's const or enum may have integers only up to 2^53")


def _check_size(schema: dict[str, Any]) -> None:
    """No chain of references is longer than their depths together, as it takes each only once."""
    depths: dict[str, int] = {}
    for count, (depth, each) in enumerate(objects_in(schema)):
        if count == _MAX_OBJECTS:
            raise InvalidRequest(f"a json_schema may have up to {_MAX_OBJECTS} objects")
        required = each.get("required")
        if max(len(each), len(required) if isinstance(required, list) else 0) > _MAX_PROPERTIES:
            raise InvalidRequest(f"a json_schema's object may have {_MAX_PROPERTIES} properties")
        if depth and isinstance(each.get("$id"), str):  # it would give a $ref several meanings
            raise InvalidRequest("the json_schema keyword $id is supported only at the top")
        if isinstance(reference := each.get("$ref"), str):
            depths[reference] = depth
    if sum(depths.values()) > _MAX_REFERENCE_DEPTHS:
        raise InvalidRequest(
            f"the json_schema has too many different $ref: their depths in it may add up to "
            f"{_MAX_REFERENCE_DEPTHS}"
        )
