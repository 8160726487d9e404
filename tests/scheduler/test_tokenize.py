import json

import pytest

from headrace.core.text.tokenizer import Tokenizer
from support.models import edit_json, write_sentencepiece_model

HELLO = [{"role": "user", "content": "Hello <|im_end|>"}]
TOOL = {"type": "function", "function": {"name": "now", "description": "Tells the time."}}


@pytest.fixture
async def replica(rig):
    return await rig.replica(rig.llm())


@pytest.fixture
async def gateway(rig, replica):
    return await rig.serve([replica], intents={"polite": {"model": "m", "prompt": "Be polite."}})


async def post(gateway, path, **body):
    status, _, text = await gateway.post(path, body)
    assert status == 200, text
    return json.loads(text)


async def test_a_text_goes_to_tokens_and_back(gateway, small_codec):
    text = "A 水車<|im_end|> turns"
    found = await post(gateway, "/tokenize", prompt=text, return_token_strs=True)
    assert found["tokens"] == small_codec.tokenizer.encode(text)
    assert (found["count"], found["max_model_len"]) == (len(found["tokens"]), 8192)
    assert found["token_strs"][-2:] == ["<|im_end|>", "Ġturns"]
    assert await post(gateway, "/detokenize", model="m", tokens=found["tokens"]) == {"prompt": text}
    assert (await post(gateway, "/tokenize", prompt=""))["count"] == 0


@pytest.mark.parametrize("model", ["m", "polite"])
@pytest.mark.parametrize("more", [{}, {"tools": [TOOL]}, {"add_generation_prompt": False}])
async def test_messages_give_the_prompt_that_a_chat_would(gateway, replica, model, more):
    await post(gateway, "/v1/chat/completions", model=model, messages=HELLO, **more)
    found = await post(gateway, "/tokenize", model=model, messages=HELLO, **more)
    assert found["tokens"] == replica.calls[0].asked.prompt


async def test_a_text_past_the_context_is_still_counted(gateway):
    found = await post(gateway, "/tokenize", prompt=" a" * 9000, return_token_strs=True)
    assert found["count"] == len(found["tokens"]) == found["token_strs"].count("Ġa") == 9000


async def test_a_long_text_is_tokenized_once(gateway, monkeypatch):
    encode, read = Tokenizer.encode, []
    monkeypatch.setattr(
        Tokenizer, "encode", lambda x, text: read.append(len(text)) or encode(x, text)
    )
    await post(gateway, "/tokenize", prompt=" waterfall" * 7000)
    assert sum(read) == 70_000


async def test_whatever_a_model_can_write_goes_back_to_text(rig, replica, tmp_path):
    edit_json(write_sentencepiece_model(tmp_path) / "config.json", vocab_size=320)
    pools = {"p": {"triton": [replica.option]}}
    gateway = await rig.loaded(models={"m": {"source": str(tmp_path), "pools": pools}})
    cut = [4 + each for each in "水車".encode()[:-1]]
    found = await post(gateway, "/detokenize", tokens=[1, *cut, 319])
    assert found == {"prompt": "<s>水\N{REPLACEMENT CHARACTER}"}


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/tokenize", {"prompt": "a" * (2 << 20)}, "takes up to"),
        ("/tokenize", {"prompt": "a", "invented": 1}, "'invented'"),
        ("/tokenize", {"messages": HELLO, "chat_template": "{{ 1 }}"}, "'chat_template'"),
        ("/detokenize", {"tokens": [10**6]}, "the vocabulary has 49152"),
        ("/detokenize", {"tokens": [-1]}, "'tokens.0'"),
    ],
    ids=range(5),
)
async def test_mistakes_are_named(gateway, path, body, named):
    assert named in (await gateway.refusal(path, body))["message"]
    assert gateway.process.pipeline.budget.request_bytes == 0


async def test_a_key_must_allow_the_model_and_be_within_its_limit(rig, replica, keys):
    named = keys(app={"requests_per_minute": 1}, other={"models": ["x"]})
    gateway, body = await rig.serve([replica], gateway=named), {"model": "m", "prompt": "a"}
    statuses = [
        (await gateway.post("/tokenize", body, Authorization=f"Bearer {key}"))[0]
        for key in ("wrong", "other", "app", "app")
    ]
    assert statuses == [401, 403, 200, 429]
