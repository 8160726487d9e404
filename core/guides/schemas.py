"""JSON schemas as llguidance takes them."""

import json
from collections.abc import Iterator
from typing import Any

from headrace.core.errors import InvalidRequest

# One space, or one indented line. Given more, a small model may write blanks until it is cut off.
_OPTIONS = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,20}"}

_MAX_OBJECTS = 2000
_MAX_PROPERTIES = 2000  # the time to compile grows with the square of an object's properties
# llguidance follows references by recursion, and a long enough chain would end the process.
_MAX_REFERENCE_DEPTHS = 1000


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
    return "%json " + json.dumps(schema | {"x-guidance": _OPTIONS})


def objects_in(value: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each JSON object with its depth, shallowest first."""
    level, depth = [value], 0
    while level:
        yield from ((depth, each) for each in level if isinstance(each, dict))
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for some in members for each in some if isinstance(each, dict | list)]
        depth += 1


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
