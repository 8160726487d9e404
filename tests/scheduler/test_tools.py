"""Tools, schemas and reasoning in the shapes of the API, from Triton and from OpenAI's servers."""

import json

import openai
import pytest

from headrace.core.text.tokenizer import Tokenizer
from headrace.scheduler.policy.signs import signs_in
from support.client import text_request
from support.fake_openai import chunk
from support.fake_triton import Failure
from support.models import SMALL
from support.scripted_llm import ScriptedLlm
from support.text_models import write_family

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": x, "parameters": CITY}} for x in ("rain", "sun")]
AS_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
CALLS = [("rain", {"city": "Oslo"}), ("sun", {"city": "水車"})]
CALLING = "\n".join(
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    for name, arguments in CALLS
)


def calls_in(message):
    return [(x.function.name, json.loads(x.function.arguments)) for x in message.tool_calls]


async def streamed(gateway, on_event=lambda event: None, **asked):
    """The choice that OpenAI's client puts together."""
    async with gateway.openai().chat.completions.stream(**asked) as stream:
        async for event in stream:
            on_event(event)
        return stream.current_completion_snapshot.choices[0]


def strict(tools):
    """That client streams no others."""
    return [each | {"function": each["function"] | {"strict": True}} for each in tools]


def outcomes_of(gateway):
    gateway.process.pipeline.observers.append((outcomes := []).append)
    return outcomes


async def test_calls_are_the_same_streamed_or_whole(rig):
    gateway = await rig.serve([await rig.replica(rig.llm(CALLING))])
    asked = {"model": "m", "messages": HELLO, "tools": strict(TOOLS)}
    (whole,) = (await gateway.openai().chat.completions.create(**asked)).choices
    assert whole.message.content is None
    for choice in (whole, await streamed(gateway, **asked)):
        assert (calls_in(choice.message), choice.finish_reason) == (CALLS, "tool_calls")
        assert len({each.id for each in choice.message.tool_calls}) == 2


async def test_strict_tools_go_to_a_pool_that_constrains_them_if_there_is_one(rig):
    able = await rig.replica(rig.llm(CALLING))
    unable = await rig.replica(rig.llm(CALLING).as_first_released())
    pools = {"unable": {"triton": [unable.option], "weight": 1e6}}
    asked = {"model": "m", "messages": HELLO, "tools": strict(TOOLS)}
    for more in ({}, {"able": {"triton": [able.option], "weight": 1}}):
        gateway = await rig.configured(models={"m": {"source": SMALL, "pools": pools | more}})
        assert calls_in((await streamed(gateway, **asked)).message) == CALLS
    assert [each.asked.guide for each in unable.calls] == [None]
    assert [each.asked.guide.kind for each in able.calls] == ["structural_tag"]


async def test_a_history_may_have_calls_results_parts_and_no_content(rig, small_codec):
    gateway = await rig.serve([replica := await rig.replica(rig.llm())])
    call = {"id": "1", "type": "function", "function": {"name": "rain", "arguments": '{"city": 7}'}}
    messages = [
        {
            "role": "user",
            "content": [{"type": "text", "text": x} for x in ("room 12", "34 guests")],
        },
        {"role": "assistant", "content": None, "refusal": None, "annotations": []},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "Heavy"}]},
    ]
    await gateway.openai().chat.completions.create(model="m", messages=messages, tools=TOOLS)
    prompt = small_codec.tokenizer.decode(replica.calls[0].asked.prompt)
    assert all(each in prompt for each in ("room 12\n34 guests", '{"city": 7}', "Heavy"))
    assert "None" not in prompt


async def test_a_prompt_with_tools_is_sized_with_them(rig):
    vendor, replica = await rig.vendor(), await rig.replica(rig.llm())
    models = {
        "m": {"source": SMALL, "pools": {"p": {"triton": [replica.option]}}},
        "theirs": {"pools": {"p": vendor.pool}},
        "counted": {
            "source": SMALL,
            "pools": {"p": {"openai": {"urls": [vendor.url], "model": "theirs"}, "outside": False}},
        },
    }
    intents = {f"ask-{name}": {"model": name} for name in models}
    outcomes = outcomes_of(gateway := await rig.loaded(models=models, intents=intents))
    tools = [{"type": "function", "function": {"name": "f", "description": " big" * 2000}}]
    for name in (*models, *intents):
        await gateway.openai().chat.completions.create(model=name, messages=HELLO, tools=tools)
        assert 2000 < outcomes[-1].operation.job.prompt_tokens < 2300, name


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"tool_choice": "required"}, "'tool_choice' needs tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x'"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "'tools.0."),
        ({"functions": [{"name": "f"}]}, "'functions' is not supported"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "'messages.0.tool_call_id'"),
        ({"messages": [{"role": "user", "content": None}]}, "'messages.0.content'"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "'messages.0.audio'"),
        ({"response_format": {"type": "json_schema"}}, "'response_format.json_schema'"),
        ({"response_format": {"type": "yaml"}}, "'response_format.type'"),
        ({"top_logprobs": 2}, "'top_logprobs' needs logprobs"),
        ({"reasoning_effort": "some"}, "'reasoning_effort'"),
    ],
)
async def test_mistakes_are_named(rig, more, named):
    gateway = await rig.serve([replica := await rig.replica(rig.llm())])
    error = await gateway.refusal(CHAT, {"model": "m", "messages": HELLO} | more)
    assert named in error["message"]
    assert not replica.calls


async def test_settings_reach_the_engine(rig):
    gateway = await rig.serve([replica := await rig.replica(rig.llm("{}"))])
    more = {"min_p": 0.25, "stop_token_ids": [77]}
    await gateway.openai().chat.completions.create(
        model="m", messages=HELLO, response_format=AS_CITY, logit_bias={"5": -3}, extra_body=more
    )
    asked = replica.calls[0].asked
    assert (asked.guide.kind, json.loads(asked.guide.text)) == ("json_schema", CITY)
    assert (asked.sampling.min_p, asked.sampling.logit_bias) == (0.25, ((5, -3),))
    assert (77,) in asked.stop_sequences

    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[{}]+"}
    _, _, text = await gateway.post("/v2/models/m/generate", {"text_input": "a"} | guide)
    assert (json.loads(text)["text_output"], replica.calls[1].asked.guide.text) == ("{}", "[{}]+")


async def test_a_schema_that_cannot_be_compiled_reaches_no_replica(rig):
    gateway = await rig.serve([replica := await rig.replica(rig.llm())])
    bad, hello = {"type": "array", "uniqueItems": True}, {"model": "m", "messages": HELLO}
    as_bad = {"type": "json_schema", "json_schema": {"schema": bad}}
    tools = [
        {
            "type": "function",
            "function": {"name": "f", "parameters": CITY | {"properties": {"city": bad}}},
        }
    ]
    for more, param in (
        ({"response_format": as_bad}, "response_format"),
        ({"tools": tools, "tool_choice": "required"}, "tools"),
    ):
        error = await gateway.refusal(CHAT, hello | more)
        assert (error["param"], "uniqueItems" in error["message"]) == (param, True)
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "(a"}
    await gateway.refusal("/v2/models/m/generate", {"text_input": "a"} | guide)
    assert not replica.calls


async def test_a_schema_that_only_one_runtime_refuses_is_no_strike(rig):
    picky, other = await rig.replica(rig.llm()), await rig.replica(rig.llm("{}"))
    picky.models["m"].failure = Failure("INTERNAL", "/xgrammar/cpp/json_schema_converter.cc:9: no")
    pools = {"picky": {"triton": [picky.option], "weight": 1e6}}
    alone = await rig.configured(models={"m": {"source": SMALL, "pools": pools}})
    asked = {"model": "m", "messages": HELLO, "response_format": AS_CITY}
    assert (await alone.refusal(CHAT, asked))["param"] == "response_format"

    pools["other"] = {"triton": [other.option], "weight": 1}
    gateway = await rig.configured(models={"m": {"source": SMALL, "pools": pools}})
    for _ in range(12):
        assert (await gateway.post(CHAT, asked))[0] == 200
    health = gateway.fleet.replicas[picky.address.grpc].models["m"].load.health
    assert len(picky.calls) > 10
    assert not (health.ejected or health.refuses_wrongly)


async def breaking(rig, script, at, kind=lambda model: model):
    """A gateway whose first replica fails at that token, once the client has seen something."""
    models = [kind(rig.llm(script)), kind(rig.llm(script))]
    for model in models:
        model.breaks_at = at
    replicas = [await rig.replica(each) for each in models]
    return await rig.serve(replicas), replicas, lambda _: [each.pause.set() for each in models]


async def test_a_broken_stream_resumes_inside_its_schema(rig):
    gateway, replicas, on_event = await breaking(rig, '{"city": "Oslo"}', 3)
    choice = await streamed(gateway, on_event, model="m", messages=HELLO, response_format=AS_CITY)
    assert choice.message.content == '{"city": "Oslo"}'
    first, second = sorted((each.calls[0].asked for each in replicas), key=lambda x: len(x.prompt))
    assert (second.guide, second.answered_tokens) == (first.guide, 3)


async def test_or_ends_with_an_error_where_the_engine_cannot_be_told_how_far_it_was(rig):
    gateway, replicas, on_event = await breaking(
        rig, '{"city": "Oslo"}', 3, lambda model: model.without("num_answered_tokens")
    )
    with pytest.raises(openai.APIError, match="replica failed"):
        await streamed(gateway, on_event, model="m", messages=HELLO, response_format=AS_CITY)
    assert sum(len(each.calls) for each in replicas) == 1


async def test_a_broken_stream_resumes_inside_a_call(rig, small_codec):
    inside_the_second = len(small_codec.tokenizer.encode(CALLING)) - 12
    gateway, _, on_event = await breaking(rig, CALLING, inside_the_second)
    choice = await streamed(gateway, on_event, model="m", messages=HELLO, tools=strict(TOOLS))
    assert calls_in(choice.message) == CALLS
    assert await gateway.metric("headrace_retries_total", kind="resume") == 1


def call(name, arguments, **more):
    return {"function": {"name": name, "arguments": arguments}} | more


WAYS_TO_STREAM_CALLS = {
    "as OpenAI": [
        call("rain", "", index=0, id="a"),
        {"index": 0, "function": {"arguments": '{"city":"Oslo"}'}},
        call("sun", '{"city": "水車"}', index=1, id="b"),
    ],
    "repeating itself": [
        call("rain", '{"city":', index=0, id="a"),
        call("rain", '"Oslo"}', index=0, id="a"),
        call("sun", '{"city": "水車"}', index=1, id="b"),
    ],
    "with one index": [call(name, json.dumps(x), index=0, id=name) for name, x in CALLS],
    "with no index, id or quoting": [call(*each) for each in CALLS],
}


@pytest.fixture
async def vendor(rig):
    return await rig.vendor()


@pytest.fixture
async def with_intents(rig, vendor):
    intents = {
        "ask": {"model": "m", "prompt": "Be brief."},
        "locate": {"model": "m", "json_schema": CITY, "reasoning": False},
    }
    return await rig.configured(models={"m": {"pools": {"p": vendor.pool}}}, intents=intents)


@pytest.mark.parametrize("way", WAYS_TO_STREAM_CALLS)
async def test_an_intent_on_an_openai_pool_keeps_calls_and_reasoning(with_intents, vendor, way):
    events = [chunk(tool_calls=[each]) for each in WAYS_TO_STREAM_CALLS[way]]
    vendor.reply = [chunk(reasoning="Hm"), chunk(reasoning="m."), *events, chunk("tool_calls")]
    choice = await streamed(with_intents, model="ask", messages=HELLO, tools=strict(TOOLS))
    assert (calls_in(choice.message), choice.finish_reason) == (CALLS, "tool_calls")
    assert choice.message.reasoning_content == "Hmm."
    assert vendor.requests[0][0]["tools"] == strict(TOOLS)


async def test_and_log_probabilities_and_choices(with_intents, vendor):
    entry = {"token": "Hi", "logprob": -1.0, "bytes": [72, 105]}
    scores = {"content": [entry | {"top_logprobs": [entry]}]}
    message = {"content": "Hi", "reasoning_content": "Hm."}
    vendor.reply = {"choices": [{"message": message, "logprobs": scores, "finish_reason": "stop"}]}
    asked = {
        "model": "ask",
        "messages": HELLO,
        "logprobs": True,
        "top_logprobs": 1,
        "n": 2,
        "seed": 4,
    }
    choices = json.loads((await with_intents.post(CHAT, asked))[2])["choices"]
    assert [(x["message"], x["logprobs"]) for x in choices] == [
        ({"role": "assistant"} | message, scores)
    ] * 2
    assert sorted((body["seed"], "n" in body) for body, _ in vendor.requests) == [
        (4, False),
        (5, False),
    ]


async def test_an_intents_schema_and_reasoning_reach_an_openai_pool(with_intents, vendor):
    await with_intents.openai().chat.completions.create(model="locate", messages=HELLO)
    await with_intents.client.infer(text_request("locate", "Where?"))
    for body, _ in vendor.requests:
        assert body["response_format"]["json_schema"]["schema"] == CITY
        assert body["reasoning_effort"] == "none"
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "a+"}
    error = await with_intents.refusal("/v2/models/ask/generate", {"text_input": "a"} | guide)
    assert ("regex is not supported" in error, len(vendor.requests)) == (True, 2)


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_that_is_only_calls_is_judged_by_them_on_any_pool(rig, vendor, stream):
    replica = await rig.replica(rig.llm(CALLING))
    calls = [
        call(name, json.dumps(x, indent=1), index=at, id=name) for at, (name, x) in enumerate(CALLS)
    ]
    whole = {
        "choices": [{"message": {"content": None, "tool_calls": calls}, "finish_reason": "stop"}]
    }
    vendor.reply = [chunk(tool_calls=calls), chunk("stop")] if stream else whole
    models = {
        "m": {"source": SMALL, "pools": {"p": {"triton": [replica.option]}}},
        "theirs": {"pools": {"p": vendor.pool}},
    }
    gateway = await rig.configured(models=models, intents={"ask": {"model": "theirs"}})
    outcomes = outcomes_of(gateway)
    for name in ("m", "theirs", "ask"):
        await gateway.post(
            CHAT, {"model": name, "messages": HELLO, "tools": TOOLS, "stream": stream}
        )
    judged = {(each.reader.said(), each.reader.finish_reason()) for each in outcomes}
    assert (len(outcomes), judged) == (
        3,
        {('rain {"city": "Oslo"}\nsun {"city": "水車"}', "tool_calls")},
    )
    assert signs_in("Hello", *judged.pop()) == []


@pytest.fixture
def thinker(tmp_path):
    """The folder of a model that reasons unless it is told not to, and its tokenizer."""
    return str(write_family(tmp_path, "qwen3")), Tokenizer(tmp_path)


async def serving(rig, source, *replicas):
    pools = {"p": {"triton": [each.option for each in replicas]}}
    return await rig.loaded(models={"m": {"source": source, "pools": pools}})


@pytest.mark.parametrize(
    "more", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
async def test_reasoning_is_kept_apart_or_turned_off(rig, thinker, more):
    source, tokenizer = thinker
    replica = await rig.replica(ScriptedLlm("m", tokenizer, "<think>hm</think>yes"))
    gateway, asked = await serving(rig, source, replica), {"model": "m", "messages": HELLO}
    whole = await gateway.openai().chat.completions.create(**asked)
    for message in (whole.choices[0].message, (await streamed(gateway, **asked)).message):
        assert (message.reasoning_content, message.content.strip()) == ("hm", "yes")
    assert (
        0 < whole.usage.completion_tokens_details.reasoning_tokens < whole.usage.completion_tokens
    )

    await gateway.post(CHAT, asked | more)
    prompts = [tokenizer.decode(each.asked.prompt) for each in replica.calls]
    assert [each.endswith("</think>\n\n") for each in prompts] == [False, False, True]


@pytest.mark.parametrize("breaks", [False, True])
async def test_a_schema_holds_from_the_end_of_the_reasoning(rig, thinker, breaks):
    source, tokenizer = thinker

    def script(asked):
        return '{"city": "oslo"}' if asked.guide else "hm</think>"

    replicas = [await rig.replica(ScriptedLlm("m", tokenizer, script)) for _ in range(2)]
    gateway = await serving(rig, source, *replicas)
    outcomes = outcomes_of(gateway)

    class FailsAtTheGuide(ScriptedLlm):
        async def respond(self, call):
            if call.asked.guide and sum(len(each.calls) for each in replicas) == 2:
                raise Failure("INTERNAL", "CUDA error")
            async for outputs in super().respond(call):
                yield outputs

    for replica in replicas if breaks else ():
        replica.models["m"] = FailsAtTheGuide("m", tokenizer, script)
    choice = await streamed(
        gateway, model="m", messages=HELLO, response_format=AS_CITY, logprobs=True
    )
    assert choice.message.reasoning_content == "hm"
    assert (json.loads(choice.message.content), choice.finish_reason) == ({"city": "oslo"}, "stop")
    assert sorted(len(each.calls) for each in replicas) == ([1, 2] if breaks else [0, 2])
    made = len(tokenizer.encode("hm</think>") + tokenizer.encode('{"city": "oslo"}'))
    assert outcomes[0].usage.output_tokens == len(choice.logprobs.content) == made
