"""The HTTP APIs in front of Triton, through the official OpenAI client where it can be used."""

import asyncio
import json

import openai
import pytest

from support.client import fetch
from support.fake_triton import CountingLlm, EchoLlm
from support.waiting import until

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
async def replica(rig):
    return await rig.replica(CountingLlm("small"), EchoLlm("echo"))


@pytest.fixture
async def gateway(rig, replica):
    intents = {"polite": {"model": "small", "prompt": "Be polite."}}
    return await rig.serve(
        [replica], intents=intents, gateway={"max_message_mb": 1, "idle_timeout_s": 1}
    )


async def test_chat_is_the_same_streamed_or_whole(gateway):
    create = gateway.openai().chat.completions.create
    whole = await create(model="small", messages=HELLO, max_completion_tokens=5)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = [
        each async for each in await create(model="small", messages=HELLO, max_tokens=5, **options)
    ]
    assert (
        "".join(each.choices[0].delta.content for each in chunks)
        == whole.choices[0].message.content
    )
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    assert last.usage == whole.usage
    assert (whole.usage.completion_tokens, whole._request_id) == (
        5,
        whole.id.removeprefix("chatcmpl-"),
    )


async def test_conversation_goes_through_the_intent_and_the_chat_template(
    gateway, replica, small_codec
):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": "Yes?"},
        {"role": "user", "content": "Bye"},
    ]
    await gateway.openai().chat.completions.create(model="polite", messages=messages, n=1, user="u")
    asked = replica.calls[0].asked
    assert small_codec.tokenizer.decode(asked.prompt) == (
        "system\nBe polite.\n\nBe brief.\nuser\nHi\nassistant\nYes?\nuser\nBye\nassistant\n"
    )
    assert (asked.sampling.temperature, asked.max_tokens + len(asked.prompt)) == (1, 8192)


async def test_completion_stops_and_models_are_listed(gateway):
    client = gateway.openai()
    reply = await client.completions.create(model="echo", prompt="one two three", stop=[" th"])
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("one two", "stop")
    assert [each.id async for each in client.models.list()] == [
        "echo",
        "ensemble",
        "polite",
        "small",
    ]
    with pytest.raises(openai.NotFoundError, match="did you mean 'small'"):
        await client.chat.completions.create(model="smal", messages=HELLO, stream=True)


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"best_of": 2}, "'best_of' is not supported"),
        ({"tools": [{"type": "function"}]}, "'tools.0.function'"),
        ({"modalities": ["audio"]}, "'modalities' is not supported"),
        ({"invented": 1}, "'invented' is not supported"),
        ({"temperature": 3}, "'temperature'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content",
        ),
        ({"messages": [{"role": "critic", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "not valid Unicode"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(gateway, replica, extra, named):
    status, _, text = await gateway.post(
        "/v1/chat/completions", {"model": "small", "messages": HELLO} | extra
    )
    assert (status, json.loads(text)["error"]["type"]) == (400, "invalid_request_error")
    assert named in json.loads(text)["error"]["message"]
    assert not replica.calls


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b'{"a":' + b"[" * 70 + b"]" * 70 + b"}", 400, "nested more than 64"),
        (b"[" * 100_000, 400, "nested more than 64"),
        (b" " * 2_000_000, 413, "over 1 MB"),
    ],
    ids=["broken", "deep", "very deep", "large"],
)
async def test_body_past_a_limit_is_refused(gateway, body, status, cause):
    found, _, text = await gateway.post("/v1/completions", body)
    assert (found, cause in text) == (status, True)


async def test_idle_connection_is_closed(gateway):
    reader, writer = await asyncio.open_connection(*gateway.endpoints.http.split(":"))
    writer.write(b"GET /v2")
    assert await reader.read() == b""
    writer.close()


async def test_client_that_leaves_a_call_that_does_not_stream_cancels_it(gateway, replica):
    replica.models["small"].gate.clear()
    call = asyncio.create_task(gateway.post("/v1/completions", {"model": "small", "prompt": "a"}))
    await until(lambda: replica.calls)
    call.cancel()
    await until(lambda: replica.calls[0].cancelled and not gateway.leases)


async def test_stream_that_breaks_ends_in_an_error_and_never_looks_complete(gateway, replica):
    replica.models["small"].pause_at = 2
    stream = await gateway.openai().chat.completions.create(
        model="small", messages=HELLO, stream=True
    )
    await anext(stream)
    await replica.stop()
    with pytest.raises(openai.APIError, match="replica"):
        _ = [each async for each in stream]


async def test_tritons_generate_routes(gateway):
    body = {
        "id": "7",
        "text_input": "one two three",
        "parameters": {"max_tokens": 2, "temperature": 0},
    }
    _, headers, text = await gateway.post(
        "/v2/models/echo/generate", body, **{"X-Request-Id": "mine"}
    )
    assert (
        json.loads(text).items()
        >= {"id": "7", "text_output": "one two", "finish_reason": "length"}.items()
    )
    assert headers["X-Request-Id"] == "mine"
    _, _, text = await gateway.post(
        "/v2/models/echo/versions/1/generate_stream", body | {"stream": True}
    )
    assert [json.loads(line[6:])["text_output"] for line in text.split("\n\n")[:-1]] == [
        "one",
        " two",
    ]
    status, _, text = await gateway.post(
        "/v2/models/echo/generate", {"text_input": "a", "max_tokens": 2**40}
    )
    assert (status, json.loads(text)) == (400, {"error": "max_tokens must hold INT32 values"})
    _, metadata = await fetch(gateway.endpoints.http, "/v2/models/echo")
    assert metadata["inputs"][0] == {"name": "text_input", "datatype": "BYTES", "shape": [-1, 1]}
