"""Schemas of the kinds that applications send."""

STRING = {"type": "string"}
SHORT = {"type": "string", "minLength": 1, "maxLength": 12}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def array(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


SCHEMAS = [
    record(city=STRING, people={"type": "integer", "minimum": 0, "maximum": 9_999_999}),
    record(questions=array(SHORT, 2, 3)),
    record(mood={"enum": ["glad", "sad", "très bien"]}, sure={"type": "boolean"}),
    record(score={"type": "number", "exclusiveMinimum": -1.5, "maximum": 1}),
    record(day={"type": "string", "format": "date"}, code=STRING | {"pattern": r"^[A-Z]{2}\d$"}),
    {"type": "object", "properties": {"a": {"type": "null"}, "b": SHORT}, "maxProperties": 2}
    | {"required": ["a", "b"]},
    {"anyOf": [record(kind={"const": "cat"}, name=SHORT), record(kind={"const": "none"})]},
    {"$ref": "#/$defs/node"}
    | {"$defs": {"node": record(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})}},
    {"type": "array", "prefixItems": [{"type": "boolean"}, SHORT], "items": False, "minItems": 2},
    {"type": "integer", "multipleOf": 7, "minimum": -99, "maximum": 999},
    array(record(id={"type": ["boolean", "null"]}), 0, 3),
    {"type": "object", "additionalProperties": {"enum": [1, 'a "b"', None]}},
    {"allOf": [{"type": "string", "maxLength": 6}, {"pattern": "^a"}]},
]
