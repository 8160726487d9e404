"""Which guides are refused, and in what words."""

import json

import pytest

from headrace.core.errors import InvalidRequest
from headrace.core.guides.grammars import check_guide
from headrace.core.requests import Guide
from support.schemas import SCHEMAS


def chain(length):
    links = {str(each): {"items": {"$ref": f"#/$defs/{each + 1}"}} for each in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def tag(**format_):
    return {"type": "structural_tag", "format": format_}


@pytest.mark.parametrize("schema", [*SCHEMAS, True, chain(300), {"title": "x", "x-own": 1}])
def test_schema_is_taken(schema):
    assert check_guide(Guide("json_schema", json.dumps(schema))) is None


@pytest.mark.parametrize(
    ("kind", "text", "named"),
    [
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"properties": {"a": {"not": {}}}}, '"not"'),
        ("json_schema", {"type": "string", "format": "colour"}, "colour"),
        ("json_schema", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ("json_schema", {"type": "string", "pattern": "(?=a)"}, "look-around"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ("json_schema", {"$ref": "#/$defs/absent"}, "absent"),
        ("json_schema", {"x-guidance": {"lenient": True}, "not": {}}, "x-guidance"),
        ("json_schema", {"items": {"$id": "inner"}}, r"\$id"),
        ("json_schema", chain(900), r"too many different \$ref"),
        ("json_schema", {"anyOf": [{}] * 2000}, "2000 objects"),
        ("json_schema", {"properties": dict.fromkeys(map(str, range(2001)), True)}, "properties"),
        ("json_schema", {"const": "\ud800"}, "cannot be enforced"),
        ("json_schema", {"enum": [1, {"id": 2**53 + 1}]}, "const or enum"),
        ("json_schema", {"propertyNames": {"maxLength": 1}}, "propertyNames"),
        ("json_schema", [], "must be an object"),
        ("json_schema", "{", "not valid JSON"),
        ("json_schema", "[" * 100_000, "not valid JSON"),
        ("regex", "(a", "unclosed group"),
        ("regex", "(" * 5000 + ")" * 5000, "nested"),
        ("ebnf_grammar", "root ::= word", "'word' not found"),
        ("ebnf_grammar", 'root ::= "a"\n' * 300, "256 rules"),
        ("structural_tag", tag(type="qwen_xml_parameter"), "qwen_xml_parameter"),
        ("structural_tag", tag(type="tag", begin="a"), "lacks the field 'content'"),
        ("structural_tag", tag(type="sequence", elements=3), "wrong type"),
        ("structural_tag", tag(type="any_text", excludes=["a"]), "excludes"),
        ("yaml", "a", "guided_decoding_guide_type"),
        ("json", "{}", "takes no guide"),
        ("regex", "", "needs a guided_decoding_guide"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_guide_that_would_not_be_enforced_is_refused_by_name(kind, text, named):
    with pytest.raises(InvalidRequest, match=named) as refusal:
        check_guide(Guide(kind, text if isinstance(text, str) else json.dumps(text)))
    assert len(str(refusal.value)) < 400
    assert "%json {" not in str(refusal.value)
