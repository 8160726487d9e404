import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

WORD = {"type": "string", "maxLength": 12}


def record(**fields):
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields} | closed


SCHEMAS = [
    record(city=WORD, rainy={"type": "boolean"}),
    record(stars={"type": "integer", "minimum": 1, "maximum": 5}),
    record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 9.5}),
    record(mood={"enum": ["glad", "sad", 'very "odd"', "水車", None, 3]}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    record(value={"anyOf": [{"type": "null"}, record(kind={"const": "box"}), WORD]}),
    {"type": "array", "items": WORD, "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [{"type": "boolean"}, WORD], "items": False, "minItems": 2},
    {
        "$defs": {"link": record(next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/link"}]})},
        "$ref": "#/$defs/link",
    },
]


def ask(client, model, schema, **options):
    return client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": "Give some JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        **options,
    )


def test_of_200_sampled_answers_all_that_end_by_themselves_are_valid(url):
    with openai.OpenAI(base_url=url, api_key="none") as client, ThreadPoolExecutor(4) as threads:
        replies = list(
            threads.map(lambda x: ask(client, "random", x, n=20, max_tokens=100, seed=0), SCHEMAS)
        )
    ended = []
    for schema, reply in zip(SCHEMAS, replies, strict=True):
        texts = [each.message.content for each in reply.choices if each.finish_reason == "stop"]
        assert texts, schema
        for text in texts:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        ended += texts
    assert sum(len(each.choices) for each in replies) == 200
    assert len(ended) >= 190
    assert len(set(ended)) >= 75


def test_a_schema_that_cannot_be_compiled_is_refused_by_name(url, model):
    client = openai.OpenAI(base_url=url, api_key="none")
    with client, pytest.raises(openai.BadRequestError, match="uniqueItems") as refusal:
        ask(client, model, {"type": "array", "uniqueItems": True})
    assert refusal.value.param == "response_format"
