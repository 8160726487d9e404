"""/v1/responses, through OpenAI's own client, whose types check every event."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from support.fake_openai import chunk

NOW = {"type": "function", "name": "now", "parameters": {"type": "object"}, "strict": False}
CALL = {"id": "c1", "type": "function", "function": {"name": "now", "arguments": '{"zone": 1}'}}


class City(BaseModel):
    name: str


@pytest.fixture
async def replica(rig):
    return await rig.replica(rig.llm())


@pytest.fixture
async def gateway(rig, replica):
    return await rig.serve([replica])


@pytest.fixture
async def vendor(rig):
    return await rig.vendor()


@pytest.fixture
async def in_front_of_vendor(rig, vendor):
    return await rig.configured(models={"m": {"pools": {"p": vendor.pool}}})


async def events_of(gateway, **body):
    _, _, text = await gateway.post("/v1/responses", {"model": "m", "stream": True} | body)
    events = []
    for name, data in (each.split("\n") for each in text.split("\n\n")[:-1]):
        events.append(TypeAdapter(ResponseStreamEvent).validate_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1].type}"
    assert [each.sequence_number for each in events] == list(range(len(events)))
    return events


def kinds(events):
    return list(dict.fromkeys(each.type.removeprefix("response.") for each in events))


async def test_it_is_the_same_streamed_or_whole(gateway, replica, small_codec):
    asked = {"input": "Count.", "instructions": "Be brief.", "metadata": {"a": "b"}}
    _, _, text = await gateway.post("/v1/responses", {"model": "m"} | asked)
    whole = Response.model_validate_json(text)
    assert (whole.output_text, whole.status) == (replica.models["m"].script, "completed")
    assert (whole.instructions, whole.metadata) == ("Be brief.", {"a": "b"})
    prompt = replica.calls[0].asked.prompt
    assert small_codec.tokenizer.decode(prompt) == "system\nBe brief.\nuser\nCount.\nassistant\n"
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (len(prompt), 7)

    events = await events_of(gateway, **asked)
    assert kinds(events) == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "completed",
    ]
    assert "".join(getattr(each, "delta", "") for each in events) == whole.output_text
    assert events[-1].response.output_text == whole.output_text
    assert events[-1].response.usage == whole.usage


async def test_an_answer_at_its_limit_is_incomplete(gateway):
    last = (await events_of(gateway, input="Count.", max_output_tokens=2))[-1]
    assert (last.type, last.response.output[0].status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"


async def test_a_format_is_the_engines_guide(gateway, replica):
    replica.models["m"].script = '{"name": "Oslo"}'
    reply = await gateway.openai().responses.parse(model="m", input="Where?", text_format=City)
    assert reply.output_parsed == City(name="Oslo")
    assert json.loads(replica.calls[0].asked.guide.text)["required"] == ["name"]


async def test_reasoning_and_calls_are_items_that_can_be_sent_back(in_front_of_vendor, vendor):
    first = CALL | {"index": 0, "function": {"name": "now", "arguments": '{"zone"'}}
    vendor.reply = [
        chunk(reasoning_content="Let me "),
        chunk(reasoning_content="see.", content="Looking."),
        chunk(tool_calls=[first]),
        chunk(tool_calls=[{"index": 0, "function": {"arguments": ": 1}"}}]),
        chunk("tool_calls"),
        {
            "choices": [],
            "usage": vendor.usage | {"completion_tokens_details": {"reasoning_tokens": 1}},
        },
    ]
    events = await events_of(in_front_of_vendor, input="Time?", tools=[NOW])
    assert {"reasoning_text.delta", "function_call_arguments.done"} <= set(kinds(events))
    reasoning, message, call = events[-1].response.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Let me see.", "Looking.")
    assert (call.call_id, call.name, call.arguments) == ("c1", "now", '{"zone": 1}')
    assert events[-1].response.usage.output_tokens_details.reasoning_tokens == 1

    vendor.reply = None
    result = {"type": "function_call_output", "call_id": "c1", "output": "Noon"}
    await in_front_of_vendor.openai().responses.create(
        model="m",
        input=[{"role": "user", "content": "Time?"}, reasoning, message, call, result],
        tools=[NOW],
        tool_choice={"type": "function", "name": "now"},
        reasoning={"effort": "low"},
    )
    said = {"content": "Looking.", "reasoning_content": "Let me see.", "tool_calls": [CALL]}
    function = {key: NOW[key] for key in ("name", "parameters", "strict")}
    assert vendor.requests[-1][0] == {
        "model": "theirs",
        "messages": [
            {"role": "user", "content": "Time?"},
            {"role": "assistant"} | said,
            {"role": "tool", "tool_call_id": "c1", "content": "Noon"},
        ],
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": "now"}},
        "reasoning_effort": "low",
    }


async def test_a_stream_that_breaks_fails(in_front_of_vendor, vendor):
    vendor.breaks = True
    events = await events_of(in_front_of_vendor, input="Hi")
    assert (kinds(events)[-2:], events[-1].response.status) == (["error", "failed"], "failed")
    stream = await in_front_of_vendor.openai().responses.create(model="m", input="Hi", stream=True)
    with pytest.raises(openai.APIError):
        _ = [each async for each in stream]


@pytest.mark.parametrize(
    ("more", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"store": True}, "store"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input.0"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content.0"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "input.0.encrypted_content"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"truncation": "auto"}, "truncation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "include.0"),
        ({"reasoning": {"summary": "detailed"}}, "reasoning.summary"),
        ({"n": 2}, "n"),
    ],
)
async def test_what_needs_state_or_cannot_be_done_is_refused_by_name(gateway, replica, more, param):
    error = await gateway.refusal("/v1/responses", {"model": "m", "input": "Hi"} | more)
    assert error["param"].startswith(param)
    assert not replica.calls


def with_schema(schema):
    return {"text": {"format": {"type": "json_schema", "schema": schema}}}


@pytest.mark.parametrize(
    ("more", "param", "said"),
    [
        (with_schema({"type": "nothing"}), "text.format", "schema"),
        (with_schema({"title": "a" * 300_000}), "text.format", "'text.format' may have"),
        ({"reasoning": {"effort": "low"}}, "reasoning.effort", "does not reason"),
        ({"tools": [NOW | {"name": "a b"}]}, "tools", "tools.0.name must be"),
        ({"tools": [NOW | {"name": "max_tokens"}] * 2}, "tools", "named 'max_tokens'"),
        (
            {"input": [{"type": "function_call_output", "call_id": "", "output": "a"}]},
            "input.0.call_id",
            "'input.0.call_id'",
        ),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": []}},
            "tool_choice.tools",
            "at least 1",
        ),
        ({"max_tokens": 5}, "max_tokens", "'max_tokens' is not supported"),
    ],
    ids=range(8),
)
async def test_refusal_names_the_field_that_was_sent(gateway, more, param, said):
    error = await gateway.refusal("/v1/responses", {"model": "m", "input": "Hi"} | more)
    assert error["param"] == param
    assert said in error["message"]


async def test_no_response_is_stored(gateway):
    reply = await gateway.openai().responses.create(model="m", input="Hi", store=False)
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        await gateway.openai().responses.retrieve(reply.id)


@pytest.mark.parametrize("path", ["/v1/audio/speech", "/v1/chat", "/v1"])
async def test_an_unknown_route_is_no_unknown_model(gateway, path):
    status, _, text = await gateway.post(path, {"model": "m"})
    assert (status, json.loads(text)["error"]["code"]) == (404, "unknown_url")
