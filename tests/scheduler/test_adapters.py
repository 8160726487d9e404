"""Clients call an adapter by its name, and reach only the replicas that hold it."""

import asyncio
import json
from dataclasses import replace

import pytest
from tritonclient.grpc import service_pb2

from headrace.core.adapters.held import HeldAdapter, write_listing
from headrace.core.config.schema import Config
from headrace.core.contracts import tokens
from headrace.core.requests import TokenRequest
from headrace.scheduler.telemetry.probes import ask_round
from headrace.scheduler.telemetry.reports import Round
from support.client import bearer, fetch, tensor_request, text_request, token_request
from support.fake_triton import CountingLlm, Failure
from support.models import SMALL
from support.waiting import until

ADAPTERS = {"sql": "acme/sql", "acme/poems": "acme/poems"}


def holding(**digests):
    model = CountingLlm("small")
    listed = {name: HeldAdapter(source=name, digest=each) for name, each in digests.items()}
    model.config.parameters["adapters"].string_value = write_listing(listed)
    return model


def models(**pools):
    return {"small": {"source": SMALL, "adapters": ADAPTERS, "pools": pools}}


def pool(*replicas, **settings):
    return {"triton": [each.option for each in replicas], **settings}


def adapters_asked(replica):
    return {call.asked.adapter for call in replica.calls}


@pytest.mark.parametrize("apart", [False, True], ids=["one pool", "two pools"])
async def test_each_front_end_reaches_only_the_replicas_that_hold_the_adapter(rig, apart):
    holder, other = await rig.replica(holding(sql="1")), await rig.replica(holding())
    pools = {"a": pool(holder, weight=1), "b": pool(other, weight=9)}
    gateway = await rig.configured(
        models=models(**pools if apart else {"a": pool(holder, other)}),
        intents={"query": {"model": "sql"}},
    )
    for _ in range(4):
        await gateway.client.infer(text_request("sql", "one"))
        await gateway.client.stream(token_request("sql", [1, 2], 3))
        assert (await gateway.post("/v1/completions", {"model": "sql", "prompt": "one"}))[0] == 200
        assert (await gateway.post("/v2/models/sql/generate", {"text_input": "one"}))[0] == 200
        routed = await gateway.client.infer(text_request("query", "one"))
    assert routed.parameters["routed_model"] == "sql"
    assert (adapters_asked(holder), len(holder.calls), other.calls) == ({"sql"}, 20, [])
    assert await gateway.metric("headrace_retries_total") == 0

    await asyncio.gather(*(gateway.client.infer(text_request("small", "one")) for _ in range(20)))
    assert adapters_asked(other) == {""}
    code, message = await gateway.client.refusal(text_request("acme/poems", "one"))
    assert (code, message) == ("UNAVAILABLE", "no replica of small holds the adapter acme/poems")
    ready = {name: each["ready"] for name, each in (await gateway.status())["models"].items()}
    assert (ready["sql"], ready["query"], ready["acme/poems"]) == (True, True, False)


async def test_key_is_granted_an_adapter_and_its_model_apart(rig, keys):
    replica = await rig.replica(holding(sql="1"))
    settings = keys(plain={"models": ["small"]}, tuned={"models": ["sql"]})
    gateway = await rig.configured(models=models(a=pool(replica)), gateway=settings)
    for key, allowed, denied in (("plain", "small", "sql"), ("tuned", "sql", "small")):
        await gateway.client.infer(text_request(allowed, "one"), metadata=bearer(key))
        refusal = await gateway.client.refusal(text_request(denied, "one"), metadata=bearer(key))
        assert refusal[0] == "PERMISSION_DENIED"
        _, listed = await fetch(gateway.endpoints.http, "/v1/models", **dict(bearer(key)))
        assert [each["id"] for each in listed["data"]] == [allowed]
    by_tensor = tensor_request("small", *tokens.write_request(TokenRequest([1], 1, adapter="sql")))
    _, message = await gateway.client.refusal(by_tensor, metadata=bearer("plain"))
    assert message == "adapter is set by the gateway; give the adapter's name as the model"
    asked = service_pb2.ModelMetadataRequest(name="sql")
    assert (await gateway.client.stub.ModelMetadata(asked, metadata=bearer("tuned"))).name == "sql"


async def test_adapter_is_counted_by_its_name_at_its_models_price(rig):
    replica = await rig.replica(holding(sql="1"))
    price = {"usd_per_million_output_tokens": 1e6}
    gateway = await rig.configured(models=models(a=pool(replica, price=price)))
    for name, count in (("sql", 3), ("small", 5)):
        await gateway.client.infer(text_request(name, "one", max_tokens=count))
        assert await gateway.metric("headrace_tokens_total", model=name, kind="output") == count
        assert await gateway.metric("headrace_requests_total", model=name) == 1
    assert {row.model: row.usd for row in gateway.ledger()} == {"small:sql": 3, "small": 5}


async def test_probes_are_asked_of_the_adapter_that_their_intent_names(rig):
    replica = await rig.replica(holding(sql="1"))
    probed = models(a=pool(replica))
    probed["small"]["probes"] = {"intent": "query"}
    gateway = await rig.configured(models=probed, intents={"query": {"model": "sql"}})
    asked = Round(id="", model="small", intent="query", pools=["a"], prompts=["a"], max_tokens=2)
    assert all((await ask_round(gateway.process.pipeline, asked))["a"])
    assert adapters_asked(replica) == {"sql"}


async def test_adapter_has_its_own_prefixes(rig):
    gateway = await rig.configured(models=models(a=pool(await rig.replica(holding(sql="1")))))
    prefixes = []
    gateway.process.pipeline.observers.append(lambda end: prefixes.append(end.operation.job.prefix))
    for name in ("sql", "sql", "small"):
        await gateway.client.infer(text_request(name, "one " * 600))
    assert prefixes[0] == prefixes[1] != prefixes[2]


@pytest.mark.parametrize(("other_digest", "resumes"), [("1", True), ("2", False)])
async def test_stream_resumes_only_on_the_same_adapter(rig, other_digest, resumes):
    replicas = [await rig.replica(holding(sql=each)) for each in ("1", other_digest)]
    gateway = await rig.configured(models=models(a=pool(*replicas)))
    whole = await gateway.client.infer(text_request("sql", "one", max_tokens=8))
    for replica in replicas:
        replica.models["small"].pause_at = 6
    asked = text_request("sql", "one", max_tokens=8, stream=True)
    answering = asyncio.create_task(gateway.client.stream(asked))
    (first,) = await until(lambda: [each for each in replicas if each.open_calls])
    await until(lambda: first.calls[-1].responses >= 6)
    first.models["small"].failure = Failure("INTERNAL")
    first.models["small"].pause.set()
    (answer,) = await answering
    assert (answer.text == whole.text, bool(answer.error)) == (resumes, not resumes)
    assert set().union(*map(adapters_asked, replicas)) == {"sql"}


async def test_replica_serves_only_the_adapters_that_its_spec_names(rig):
    replica = await rig.replica(holding(sql="1"))
    gateway = await rig.configured(models=models(a=pool(replica)))
    (known,) = gateway.fleet.replicas.values()
    known.spec = replace(known.spec, served=frozenset({"small"}))
    gateway.fleet.rebuild()
    await gateway.client.infer(text_request("small", "one"))
    assert (await gateway.client.refusal(text_request("sql", "one")))[0] == "UNAVAILABLE"


@pytest.mark.parametrize("beside_triton", [False, True])
async def test_vllm_gets_the_adapters_that_it_lists_while_it_lists_them(rig, beside_triton):
    servers = [await rig.vendor() for _ in range(2)]
    servers[0].models = 200, {"data": [{"id": "theirs"}, {"id": "sql", "parent": "theirs"}]}
    pools = {"v": {"openai": {"urls": [each.url for each in servers], "model": "theirs"}}}
    pools["v"] |= {"outside": False}
    if beside_triton:
        pools["t"] = pool(await rig.replica(holding()))
    gateway = await rig.configured(models=models(**pools))

    async def ask():
        body = {"model": "sql", "messages": [{"role": "user", "content": "one"}]}
        assert (await gateway.post("/v1/chat/completions", body))[0] == 200
        await gateway.client.infer(text_request("sql", "one"))
        found = [[body["model"] for body, _ in each.requests] for each in servers]
        for each in servers:
            each.requests.clear()
        return found

    assert await ask() == [["sql", "sql"], []]
    servers[0].models, servers[1].models = servers[1].models, servers[0].models
    replicas = gateway.fleet.replicas.values()
    await until(lambda: ["sql" in each.listed for each in replicas][:2] == [False, True])
    assert await ask() == [[], ["sql", "sql"]]


@pytest.mark.parametrize("name", ["small", "ask", "ensemble", "taken"])
def test_adapters_name_is_its_own(name):
    given = {
        "models": {
            "first": {"source": "a", "adapters": {"taken": "b"}},
            "small": {"source": "a", "adapters": {name: "b"}},
        },
        "intents": {"ask": {"model": "taken"}},
    }
    with pytest.raises(ValueError, match="the name is already used by"):
        Config.model_validate_json(json.dumps(given))
