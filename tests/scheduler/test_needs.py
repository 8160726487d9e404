"""Each request goes to the pools that can honour it, so adding a pool never breaks a call."""

import json

import pytest

from headrace.core.text.codec import TextCodec
from support.models import SMALL, write_sentencepiece_model
from support.scripted_llm import ScriptedLlm

CHAT = "/v1/chat/completions"
HELLO = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
TOOLS = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}]
JSON = {"response_format": {"type": "json_object"}}
PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


def schema(**keywords):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": keywords}}}


def as_stock(model):
    """NVIDIA's compiled backend, set up for no guided decoding."""
    model.config.backend = "tensorrtllm"
    return model.as_first_released()


async def serving(rig, *, weighted=True, **pools):
    weight = {"weight": 1} if weighted else {}
    pools = {name: weight | pool for name, pool in pools.items()}
    return await rig.configured(models={"m": {"source": SMALL, "pools": pools}})


def on(replica):
    return {"triton": [replica.option]}


async def pools_of(gateway, body, path=CHAT):
    """Those that answer it. None of the others is asked, or counted as having failed."""
    replies = [await gateway.post(path, body, **{"X-Session-Id": str(at)}) for at in range(10)]
    assert [(status, text) for status, _, text in replies if status != 200] == []
    assert await gateway.metric("headrace_retries_total") == 0
    return {headers["X-Headrace-Pool"] for _, headers, _ in replies}


NEW = [
    (JSON, "response_format"),
    ({"tools": TOOLS, "tool_choice": "required"}, "response_format"),
    ({"logprobs": True}, "logprobs"),
    ({"logit_bias": {"5": 1}}, "logit_bias"),
    ({"min_p": 0.1}, "min_p"),
]


@pytest.mark.parametrize("kind", [as_stock, lambda model: model.as_first_released()])
@pytest.mark.parametrize("weighted", [False, True])
async def test_a_pool_gets_only_what_its_replicas_declare(rig, kind, weighted):
    old, new = await rig.replica(kind(rig.llm())), await rig.replica(rig.llm())
    gateway = await serving(rig, weighted=weighted, old=on(old), new=on(new))
    for more, _ in NEW:
        assert await pools_of(gateway, HELLO | more) == {"new"}, more
    if weighted:
        assert await pools_of(gateway, HELLO | {"tools": TOOLS}) == {"old", "new"}


async def test_a_penalty_keeps_away_from_an_engine_that_would_misread_it(rig):
    stock, ours = await rig.replica(as_stock(rig.llm())), await rig.replica(rig.llm())
    gateway = await serving(rig, stock=on(stock), ours=on(ours))
    assert await pools_of(gateway, HELLO | {"presence_penalty": 1}) == {"ours"}


async def test_what_no_pool_can_honour_is_refused_by_name(rig):
    old = await rig.replica(rig.llm().as_first_released())
    for gateway in (await serving(rig, old=on(old)), await rig.front([old], tokenizer=True)):
        for more, param in NEW:
            assert (await gateway.refusal(CHAT, HELLO | more))["param"] == param
    assert not old.calls


async def test_a_replica_that_is_upgraded_offers_more(rig):
    replica = await rig.replica(rig.llm().as_first_released())
    gateway = await serving(rig, p=on(replica))
    await gateway.refusal(CHAT, HELLO | JSON)
    (known,) = gateway.fleet.replicas.values()
    replica.models["m"] = rig.llm()
    known.adopt({"m": replica.models["m"].config}, {"m": frozenset("1")})
    assert await pools_of(gateway, HELLO | JSON) == {"p"}


VENDORS_OWN = [
    {"messages": PICTURE},
    {"prediction": {"type": "content", "content": "a"}},
    {"messages": [{"role": "user", "content": " a" * 9000}]},
    schema(type="array", uniqueItems=True),
]


async def test_a_triton_pool_with_no_traffic_changes_nothing_for_an_openai_pool(rig):
    vendor, replica = await rig.vendor(), await rig.replica(rig.llm())
    gateway = await serving(rig, vendor=vendor.pool, ours=on(replica) | {"weight": 0})
    for more in [{"tools": TOOLS}, JSON, {"n": 3}, {"logprobs": True}, *VENDORS_OWN]:
        status, _, text = await gateway.post(CHAT, HELLO | more)
        assert (status, json.loads(text)["novelty"]) == (200, 1)
        assert vendor.requests[-1][0] == HELLO | more | {"model": "theirs"}
    assert not replica.calls


async def test_with_traffic_it_gets_its_share_of_what_it_can_honour(rig):
    vendor, old = await rig.vendor(), await rig.replica(rig.llm().as_first_released())
    gateway = await serving(rig, vendor=vendor.pool, old=on(old))
    assert await pools_of(gateway, HELLO | {"tools": TOOLS}) == {"vendor", "old"}
    for more in [*(each for each, _ in NEW), *VENDORS_OWN]:
        assert await pools_of(gateway, HELLO | more) == {"vendor"}, more
        assert vendor.requests[-1][0] == HELLO | more | {"model": "theirs"}


@pytest.mark.parametrize(
    "more",
    [
        {"min_p": 0.1},
        {"logit_bias": {"5": 1}},
        {"stop_token_ids": [5]},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
async def test_a_vendor_that_is_added_gets_nothing_that_it_might_misread(rig, more):
    vendor, replica = await rig.vendor(), await rig.replica(rig.llm())
    gateway = await serving(rig, vendor=vendor.pool, ours=on(replica))
    assert await pools_of(gateway, HELLO | more) == {"ours"}


async def test_no_request_is_sent_outside_for_being_unusual(rig, keys):
    vendor, replica = await rig.vendor(), await rig.replica(rig.llm().as_first_released())
    reserve = {"spill": {"max_usd_per_hour": 1}, "price": {"usd_per_million_input_tokens": 1}}
    for pool, key in ((reserve, {}), ({"weight": 1}, {"inside_only": True})):
        pools = {"vendor": vendor.pool | pool, "ours": on(replica) | {"weight": 1}}
        models = {"m": {"source": SMALL, "pools": pools}}
        gateway = await rig.configured(models=models, gateway=keys(app=key))
        for more in (JSON, *VENDORS_OWN):
            await gateway.refusal(CHAT, HELLO | more, Authorization="Bearer app")
    assert not vendor.requests


async def sharing(rig, folder, software, generation, **settings):
    """A model whose traffic is split between Triton and a server that says it is `software`."""
    (folder / "generation_config.json").write_text(json.dumps(generation))
    server = await rig.vendor()
    server.models = 200, {"data": [{"id": "theirs", "owned_by": software}]}
    replica = await rig.replica(ScriptedLlm("m", TextCodec(folder).tokenizer))
    pools = {"server": server.pool | {"outside": False}, "ours": on(replica)}
    pools = {name: pool | {"weight": 1} for name, pool in pools.items()}
    return server, await rig.loaded(
        models={"m": {"source": str(folder), "pools": pools} | settings}
    )


@pytest.fixture
def folder(tmp_path):
    write_sentencepiece_model(tmp_path)
    return tmp_path


async def sent_to(server, gateway, body, path=CHAT):
    assert "server" in await pools_of(gateway, body, path)
    return server.requests[-1][0]


@pytest.mark.parametrize(("software", "any_token"), [("vllm", -1), ("tensorrt_llm", 0)])
async def test_an_engine_beside_triton_gets_the_models_defaults(rig, folder, software, any_token):
    stated = {"top_p": 0.5, "repetition_penalty": 1.5, "max_new_tokens": 9, "stop_strings": "x"}
    server, gateway = await sharing(rig, folder, software, stated | {"min_new_tokens": 2})
    always = {"repetition_penalty": 1.5, "max_tokens": 9, "min_tokens": 2, "stop": ["x"]}
    sampled = always | {"temperature": 1, "top_p": 0.5, "top_k": any_token, "min_p": 0}
    assert await sent_to(server, gateway, HELLO) == HELLO | sampled | {"model": "theirs"}
    sent = await sent_to(server, gateway, HELLO | {"top_p": 0.9, "max_tokens": 20, "stop": "y"})
    assert (sent["top_p"], sent["max_tokens"], sent["stop"]) == (0.9, 20, ["y", "x"])
    sent = await sent_to(server, gateway, {"text_input": "a"}, "/v2/models/m/generate")
    assert sent == always | {"model": "theirs", "prompt": "a", "temperature": 0}


async def test_an_engine_beside_triton_gets_the_configs_reasoning_and_variables(rig, folder):
    settings = {"reasoning": False, "template_variables": {"tone": "dry"}}
    server, gateway = await sharing(rig, folder, "vllm", {}, **settings)
    for more, wanted in [
        ({}, {}),
        ({"messages": PICTURE}, {}),
        ({"reasoning_effort": "low"}, {"enable_thinking": True}),
        ({"chat_template_kwargs": {"tone": "warm"}}, {"tone": "warm"}),
    ]:
        sent = await sent_to(server, gateway, HELLO | more)
        assert sent["chat_template_kwargs"] == {"enable_thinking": False, "tone": "dry"} | wanted


async def test_an_unknown_server_gets_only_openais_fields(rig, folder):
    server, gateway = await sharing(rig, folder, "other", {"top_k": 5}, reasoning=False)
    sent = await sent_to(server, gateway, HELLO)
    assert sent == HELLO | {"model": "theirs", "reasoning_effort": "none"}
    sent = await sent_to(server, gateway, {"model": "m", "prompt": "a"}, "/v1/completions")
    assert sent == {"model": "theirs", "prompt": "a", "max_tokens": 16}


ANSWERED = {"messages": [*HELLO["messages"], {"role": "assistant", "content": "Hi"}]}


@pytest.mark.parametrize(
    ("software", "generation", "settings", "more"),
    [
        ("vllm", {"suppress_tokens": [5]}, {}, {}),
        ("vllm", {"sequence_bias": [[[5], 1]]}, {}, {}),
        ("other", {}, {"template_variables": {"tone": "dry"}}, {}),
        ("llamacpp", {}, {}, ANSWERED),
        ("llamacpp", {}, {}, {"documents": [{"text": "a"}]}),
    ],
)
async def test_a_server_gets_no_chat_whose_settings_it_would_drop(
    rig, folder, software, generation, settings, more
):
    _, gateway = await sharing(rig, folder, software, generation, **settings)
    assert await pools_of(gateway, HELLO | more) == {"ours"}


def test_template_variables_are_refused_beside_a_vendor(rig):
    pools = {
        "ours": {"replicas": 1},
        "paid": {"openai": {"url": "http://127.0.0.1:1/v1"}, "weight": 1},
    }
    with pytest.raises(ValueError, match="paid is a vendor"):
        rig.setup(models={"m": {"source": SMALL, "template_variables": {"a": 1}, "pools": pools}})


async def test_a_refusal_names_the_ways_out(rig):
    gateway = await serving(rig, old=on(await rig.replica(rig.llm().as_first_released())))
    message = (await gateway.refusal(CHAT, HELLO | {"min_p": 0.1}))["message"]
    assert "write or build that again" in message
    assert "generation_config: false" in message


async def test_a_server_gives_no_more_alternatives_than_were_asked_for(rig, folder):
    server, gateway = await sharing(rig, folder, "llamacpp", {})
    top = [{"token": text, "logprob": -at} for at, text in enumerate("abc")]
    scores = {"content": [top[0] | {"top_logprobs": top}]}
    server.reply = {"choices": [{"text": "a", "logprobs": scores, "finish_reason": "stop"}]}
    body = {"model": "m", "prompt": "a", "logprobs": 0}
    replies = [await gateway.post("/v1/completions", body | {"user": x}) for x in "0123456789"]
    (found, *_) = (text for _, headers, text in replies if headers["X-Headrace-Pool"] == "server")
    assert json.loads(found)["choices"][0]["logprobs"]["top_logprobs"] == [{"a": 0}]
