"""Each request goes to the pools that can honour it, so adding a pool never breaks a call."""

import json

import pytest

from support.models import SMALL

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
