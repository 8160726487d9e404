import math

import openai
import pytest

from headrace.core.contracts import logprobs, tokens
from headrace.core.requests import Logprob
from headrace.core.text.codec import TextCodec
from support.fake_triton import EchoLlm
from support.models import write_sentencepiece_model
from support.scripted_llm import ScriptedLlm, logprob_of

HELLO = [{"role": "user", "content": "Hello"}]
ANSWER = "A \N{SNOWMAN} is made of snow."


@pytest.fixture
async def gateway(rig):
    intents = {"polite": {"model": "m", "prompt": "Be polite."}}
    return await rig.serve([await rig.replica(rig.llm(ANSWER))], intents=intents)


async def test_a_chat_has_one_for_each_token_streamed_or_whole(gateway, small_codec):
    create, ids = gateway.openai().chat.completions.create, small_codec.tokenizer.encode(ANSWER)
    asked = {"model": "m", "messages": HELLO, "logprobs": True, "top_logprobs": 3}
    whole = (await create(**asked)).choices[0].logprobs.content
    assert [each.logprob for each in whole] == list(map(logprob_of, ids))
    assert b"".join(bytes(each.bytes) for each in whole) == ANSWER.encode()
    for each in whole:
        assert [x.logprob for x in each.top_logprobs] == [each.logprob - at for at in range(3)]
        assert each.top_logprobs[0].token == each.token
    stream = await create(**asked, stream=True)
    assert [x async for each in stream for x in each.choices[0].logprobs.content] == whole


async def test_tokens_past_a_stop_string_have_none(gateway):
    reply = await gateway.openai().completions.create(model="m", prompt="a", logprobs=0, stop=" is")
    assert reply.choices[0].logprobs.tokens[-1] == " is"
    assert len(reply.choices[0].logprobs.tokens) == reply.usage.completion_tokens


@pytest.mark.parametrize("in_ids", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 1])
async def test_echo_scores_the_prompt(gateway, small_codec, in_ids, max_tokens):
    prompt = "Café in the 水車 mill"
    ids = small_codec.tokenizer.encode(prompt)
    asked = {"model": "m", "prompt": ids if in_ids else prompt, "echo": True, "logprobs": 2}
    reply = await gateway.openai().completions.create(**asked, max_tokens=max_tokens)
    text, found = reply.choices[0].text, reply.choices[0].logprobs
    assert (text, reply.usage.completion_tokens) == (prompt + "A" * max_tokens, max_tokens)
    ids = ids + small_codec.tokenizer.encode("A") * max_tokens
    assert found.token_logprobs == [None, *map(logprob_of, ids[1:])]
    assert [each and len(each) for each in found.top_logprobs] == [None] + [2] * (len(ids) - 1)
    whole = [
        each for each in zip(found.tokens, found.text_offset, strict=True) if "\\" not in each[0]
    ]
    assert len(whole) > 3
    assert all(text.startswith(token, at) for token, at in whole)

    stream = await gateway.openai().completions.create(**asked, max_tokens=max_tokens, stream=True)
    offsets = [at async for each in stream for at in each.choices[0].logprobs.text_offset]
    assert offsets == found.text_offset


@pytest.mark.parametrize(
    ("asked", "text", "offsets"),
    [
        ({"prompt": "a"}, " the水 a", [0, 4, 4, 4, 5]),
        ({"prompt": "a", "model": "polite"}, "the水 a", [0, 3, 3, 3, 4]),
        ({"prompt": "水a", "echo": True, "max_tokens": 1}, "水a the", [0, 0, 0, 0, 1, 2]),
        (
            {"prompt": [4 + each for each in b"\x86\x86\xe6x"], "echo": True, "max_tokens": 1},
            "\N{REPLACEMENT CHARACTER}" * 3 + "x the",
            [0, 1, 2, 3, 4],
        ),
    ],
    ids=range(4),
)
async def test_an_offset_is_that_of_the_character_in_which_a_token_begins(
    rig, tmp_path, asked, text, offsets
):
    tokenizer = TextCodec(write_sentencepiece_model(tmp_path)).tokenizer
    replica = await rig.replica(ScriptedLlm("m", tokenizer, "the水 a"))
    gateway = await rig.loaded(
        models={"m": {"source": str(tmp_path), "pools": {"p": {"triton": [replica.option]}}}},
        intents={"polite": {"model": "m"}},
    )
    (choice,) = (
        await gateway.openai().completions.create(**{"model": "m"} | asked, logprobs=0)
    ).choices
    assert (choice.text, choice.logprobs.text_offset) == (text, offsets)


async def test_a_broken_stream_goes_on_with_each_token_scored_once(rig, small_codec):
    models = [rig.llm(ANSWER), rig.llm(ANSWER)]
    for each in models:
        each.breaks_at = 2  # inside the snowman, whose first token the client has not been sent
    gateway, found = await rig.serve([await rig.replica(each) for each in models]), []
    async for chunk in await gateway.openai().completions.create(
        model="m", prompt="So it", echo=True, logprobs=1, stream=True
    ):
        found += chunk.choices[0].logprobs.token_logprobs
        for each in models:
            each.pause.set()
    ids = small_codec.tokenizer.encode("So it") + small_codec.tokenizer.encode(ANSWER)
    assert found == [None, *map(logprob_of, ids[1:])]
    assert await gateway.metric("headrace_retries_total", kind="resume") == 1


class Giving(EchoLlm):
    def __init__(self, rows):
        super().__init__("m")
        self._rows = rows

    async def respond(self, call):
        yield tokens.write_tokens([100, 101]) + logprobs.write_answer(self._rows, 0)


async def test_a_token_that_had_no_chance_is_still_json(rig):
    gateway = await rig.serve([await rig.replica(Giving([Logprob(-math.inf), Logprob(-1)]))])
    reply = await gateway.openai().completions.create(model="m", prompt="a", logprobs=0)
    assert reply.choices[0].logprobs.token_logprobs == [-9999, -1]


@pytest.mark.parametrize("rows", [[], [Logprob(-1)], [Logprob(-1, ((-5, -1),))] * 2])
async def test_a_replica_whose_rows_do_not_fit_its_tokens_has_failed(rig, rows):
    gateway = await rig.serve([await rig.replica(Giving(rows))])
    with pytest.raises(openai.InternalServerError):
        await gateway.openai().completions.create(model="m", prompt="a", logprobs=1)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"logprobs": 21}, "logprobs"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"model": "polite", "echo": True, "logprobs": 1}, "echo"),
        ({"model": "polite", "prompt": [1, 2]}, "prompt"),
        ({"prompt": " a" * 500, "echo": True, "logprobs": 20, "stream": True}, "echo"),
        ({"prompt": " a" * 500, "echo": True, "logprobs": 20, "n": 64}, "echo"),
        ({"logit_bias": {"the": 1}}, "logit_bias"),
    ],
    ids=range(7),
)
async def test_what_cannot_be_scored_is_refused_by_name(gateway, body, param):
    error = await gateway.refusal("/v1/completions", {"model": "m", "prompt": "a"} | body)
    assert error["param"] == param
