"""What TensorRT-LLM's xgrammar would not enforce, found by trying its version, 0.1.32.

It skips a keyword that it lacks, with at most a log line. A pattern that it cannot read throws in
the middle of the engine's step.
"""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from headrace.core.requests import Guide

_SKIPPED = (
    *("multipleOf", "uniqueItems", "contains", "additionalItems", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "unevaluatedProperties", "dependencies"),
    *("dependentRequired", "dependentSchemas", "not", "if", "$dynamicRef", "$recursiveRef"),
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LENGTHS = ("minLength", "maxLength")
_COMBINING = ("$ref", "anyOf", "oneOf", "allOf")
_NEED_A_TYPE = (
    *(*_BOUNDS, *_LENGTHS, "pattern", "format"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
)
_OF_STRUCTURE = ("properties", "required", "additionalProperties", "items", "prefixItems")
_FORMATS = {
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
    *("uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
}
_REGEX_SYNTAX = "regular expression syntax, such as flags or \\b"
_MAX_SCHEMAS = 2000
_SIZE = f"{_MAX_SCHEMAS} schemas or more"

GAPS = (*_SKIPPED, *_NEED_A_TYPE, *_COMBINING, *_OF_STRUCTURE, _REGEX_SYNTAX, _SIZE)
"""All that `gaps_in` may name."""

# Each escape and class is consumed whole, so that what is inside it is not taken for syntax.
_REGEX_PARTS = re.compile(
    r"(?P<gap>\\[pPbBAzZk1-9]|\\x\{|\(\?(?!:|<\w)|\{,|\{[\d,]* |\[\[:|[*+?}][*+{]"
    r"|\|\$?$|^\^?\||[(|]\|)"
    r"|\\.|\[(?:\\[^pP]|[^\]\\\[])*\]",
    re.DOTALL,
)


@functools.lru_cache(128)
def gaps_in(guide: Guide) -> frozenset[str]:
    if guide.kind == "regex":
        return frozenset([_REGEX_SYNTAX] if _is_unreadable(guide.text) else [])
    if guide.kind not in ("json_schema", "structural_tag"):
        return frozenset()
    try:
        whole = json.loads(guide.text)
    except (ValueError, RecursionError):
        return frozenset()  # `check_guide` says why
    found: set[str] = set()
    waiting = [whole] if isinstance(whole, dict) else []
    for _ in range(_MAX_SCHEMAS):
        if not waiting:
            return frozenset(found)
        found.update(_gaps_of(schema := waiting.pop()))
        waiting += (each for each in _parts_of(schema) if isinstance(each, dict))
    return frozenset([*found, _SIZE])


def _parts_of(schema: dict[str, Any]) -> Iterator[Any]:
    """Those of a schema, or of a structural tag."""
    for key in ("items", "additionalProperties", "format", "content", "json_schema"):
        yield schema.get(key)
    for key in ("anyOf", "oneOf", "allOf", "prefixItems", "elements", "tags"):
        yield from parts if isinstance(parts := schema.get(key), list) else ()
    for key in ("properties", "$defs", "definitions"):
        yield from parts.values() if isinstance(parts := schema.get(key), dict) else ()


def _gaps_of(schema: dict[str, Any]) -> Iterator[str]:
    yield from (key for key in _SKIPPED if key in schema)
    if combining := [key for key in _COMBINING if key in schema]:  # it reads nothing beside one
        yield from combining[1:]
        yield from (key for key in (*_NEED_A_TYPE, *_OF_STRUCTURE) if key in schema)
    if isinstance(parts := schema.get("allOf"), list) and len(parts) > 1:
        yield "allOf"
    if not f"{schema.get('$ref', '#')}/".startswith("#/"):
        yield "$ref"
    if "type" not in schema:
        yield from (key for key in _NEED_A_TYPE if key in schema)
    if isinstance(schema.get("items"), list):
        yield "items"
    yield from _number_gaps(schema)
    yield from _string_gaps(schema)
    yield from _object_gaps(schema)


def _number_gaps(schema: dict[str, Any]) -> Iterator[str]:
    """Its ranges leak: 0 to 120 takes 129, and 0 to 1 takes 1.5. These few were tried whole."""
    bounds = {key: schema[key] for key in _BOUNDS if key in schema}
    if schema.get("type") == "integer":
        is_small = bounds.get("minimum") in range(10) and bounds.get("maximum") in (*range(11), 100)
        if (is_small and len(bounds) == 2) or bounds in ({"minimum": 1}, {"exclusiveMinimum": 0}):
            return
    if bounds != {"minimum": 0}:
        yield from bounds


def _string_gaps(schema: dict[str, Any]) -> Iterator[str]:
    pattern, format_ = schema.get("pattern"), schema.get("format")
    has_format = isinstance(format_, str) and "string" in str(schema.get("type"))
    if isinstance(pattern, str) and _is_unreadable(pattern):
        yield _REGEX_SYNTAX
    if has_format and (format_ not in _FORMATS or pattern):
        yield "format"
    if has_format or pattern:
        yield from (key for key in _LENGTHS if key in schema)


def _object_gaps(schema: dict[str, Any]) -> Iterator[str]:
    properties, required = schema.get("properties"), schema.get("required")
    declared = properties if isinstance(properties, dict) else {}
    if isinstance(required, list) and any(str(name) not in declared for name in required):
        yield "required"
    # It would let a declared property come again as an additional one, with any value.
    if declared and schema.get("additionalProperties", False) is not False:
        yield "additionalProperties"


def _is_unreadable(pattern: str) -> bool:
    return any(each["gap"] for each in _REGEX_PARTS.finditer(pattern))
