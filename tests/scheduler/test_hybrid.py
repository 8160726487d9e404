"""One model in an own pool, which echoes, and at a vendor, which says "Hello there"."""

import asyncio
import time
from collections import defaultdict

import grpc
import openai
import pytest

from headrace.scheduler.access.keys import Key, KeyFile, digest
from headrace.scheduler.policy.weights import Override, Weights
from headrace.scheduler.telemetry import shadows
from headrace.scheduler.telemetry.probes import ask_round
from headrace.scheduler.telemetry.reports import Round, Tally, top_of
from support.client import text_request
from support.fake_triton import EchoLlm, Embedder, Failure
from support.models import SMALL
from support.waiting import until

VENDORS = "Hello there"
FAILED = "the replica failed; the gateway's log has the cause"
# Each request costs $0.002.
PRICE = {"usd_per_million_output_tokens": 1000}
TRIED = {"allow_rollout": True}


@pytest.fixture
async def own(rig):
    return await rig.replica(EchoLlm("chat"))


@pytest.fixture
async def vendor(rig):
    return await rig.vendor()


@pytest.fixture
def start(rig, own, vendor, tmp_path):
    keys = {
        "open": Key(sha256=digest("open"), tenant="a", admin=True),
        "strict": Key(sha256=digest("strict"), tenant="b", inside_only=True),
        "sibling": Key(sha256=digest("sibling"), tenant="b"),
    }
    KeyFile(keys=keys).write(tmp_path / "keys.json")

    async def start(theirs, override=None, ours=None, **settings):
        pools = {"own": ours or {"triton": [own.option]}, "vendor": vendor.pool | theirs}
        settings |= {"keys_file": str(tmp_path / "keys.json"), "share_prefix_cache": True}
        models = {"chat": {"source": SMALL, "pools": pools}}
        gateway = await rig.configured(models=models, gateway=settings)
        if override:
            gateway.placement.set_weights(Weights(version=1, models={"chat": Override(**override)}))
        return gateway

    return start


async def say(gateway, key="open", session=None, **inputs):
    request = text_request("chat", "one two", max_tokens=2, **inputs)
    if session:
        request.parameters["session_id"].string_param = session
    (answer,) = await gateway.client.stream(request, metadata=[("authorization", f"Bearer {key}")])
    return answer.error or answer.text


def sealed(gateway):
    gateway.meter.seal(time.time())
    return gateway.meter.batches[-1]


def watch(gateway):
    """Gives a function for each pool's tally from now on."""
    tallies, found = gateway.process.tallies, defaultdict(Tally)

    def tally(pool):
        for name, cohorts in tallies.take().get("chat", {}).items():
            for each in cohorts.values():
                found[name].add(each)
        return found[pool]

    return tally


async def test_user_stays_with_one_pool_over_both_protocols(start):
    gateway = await start({"weight": 1})
    homes = {user: await say(gateway, session=user) for user in map(str, range(12))}
    assert set(homes.values()) == {"one two", VENDORS}
    for user, text in homes.items():
        body = {"model": "chat", "prompt": "one two", "user": user}
        assert text in (await gateway.post("/v1/completions", body, Authorization="Bearer open"))[2]


@pytest.mark.parametrize("status", [500, 429, 404, 400])
async def test_candidates_failures_reach_its_tally_and_no_client(start, vendor, status):
    gateway = await start(TRIED, {"candidate": "vendor", "share": 0.999999})
    vendor.refusal = status, {"Retry-After": "30"}, "no"
    assert [await say(gateway) for _ in range(6)] == ["one two"] * 6
    assert watch(gateway)("vendor").failed == 6


async def test_pool_with_no_weight_gets_nothing_even_when_the_other_fails(start, own, vendor):
    gateway = await start({"weight": 0})
    own.models["chat"].failure = Failure("INTERNAL")
    assert await say(gateway) == FAILED
    assert not vendor.requests


@pytest.mark.parametrize(
    ("theirs", "override"),
    [
        ({"weight": 1000}, None),
        ({"spill": {"max_usd_per_hour": 1000}, "price": PRICE}, None),
        (TRIED, {"candidate": "vendor", "shadow": 1}),
        (TRIED, {"promoted": ["vendor"], "basis": {"own": 1, "vendor": 0}}),
    ],
    ids=["weight", "spill", "shadow", "promoted"],
)
async def test_one_key_keeps_its_whole_tenant_from_the_vendor(start, own, vendor, theirs, override):
    gateway = await start(theirs, override)
    assert await say(gateway, "sibling") == "one two"
    own.models["chat"].failure = Failure("INTERNAL")
    assert await say(gateway, "strict") == FAILED
    assert not vendor.requests
    own.models["chat"].failure = None if override else Failure("INTERNAL")
    await say(gateway, "open")
    await until(lambda: vendor.requests)


async def test_tenant_that_forbids_the_only_pool_is_refused(start, vendor):
    gateway = await start({}, ours=vendor.pool)
    with pytest.raises(openai.PermissionDeniedError, match="outside vendor"):
        await gateway.openai("strict").completions.create(model="chat", prompt="secret")
    assert not vendor.requests


async def test_spill_stops_at_this_gateways_part_of_the_cap_and_comes_home(start, own):
    spill = {"spill": {"max_usd_per_hour": 2 * 61 * 0.0065}, "price": PRICE}
    gateway = await start(spill, slo={"ttft_ms": 40})
    gateway.placement.set_weights(Weights(version=1, gateways=2))
    own.report("chat", active=0, max_requests=1)
    await until(lambda: gateway.fleet.hosts("chat")[0].load.max_requests == 1)
    own.models["chat"].gate.clear()
    held = [asyncio.create_task(say(gateway)) for _ in range(2)]
    await until(lambda: gateway.leases == 2)

    assert [await say(gateway) for _ in range(3)] == [VENDORS] * 3
    held.append(asyncio.create_task(say(gateway)))
    await until(lambda: gateway.placement.waiting()["chat"])
    await asyncio.sleep(0.05)
    own.models["chat"].gate.set()
    assert [*await asyncio.gather(*held), await say(gateway)] == ["one two"] * 4
    usd = {each.pool: each.usd for each in sealed(gateway).usage}
    assert usd == {"own": 0, "vendor": pytest.approx(0.006)}


@pytest.mark.parametrize("stream", [False, True])
async def test_shadow_is_compared_and_counted_apart(start, stream, monkeypatch):
    monkeypatch.setattr(shadows, "_OWN_COPIES", 1)
    gateway = await start(TRIED | {"price": PRICE}, {"candidate": "vendor", "shadow": 1})
    assert await say(gateway, stream=stream) == "one two"
    tally = watch(gateway)
    await until(lambda: tally("vendor").compared and tally("own").compared)
    batch = sealed(gateway)
    assert {(each.pool, each.tenant, each.purpose, each.usd) for each in batch.usage} == {
        ("own", "a", "served", 0),
        ("own", "", "shadow", 0),
        ("vendor", "", "shadow", 0.002),
    }
    assert [
        (each.answered, each.same, each.agreement) for each in map(tally, ("own", "vendor"))
    ] == [
        (1, 1, 1),
        (1, 0, 0),
    ]
    assert tally("vendor").signs == {"texts rewritten": 1}
    assert "one two" not in batch.model_dump_json()
    assert await gateway.metric("headrace_tokens_total", kind="output") == 2


@pytest.mark.parametrize(("city", "same"), [("Oslo", 1), ("Rome", 0)])
async def test_shadow_of_a_call_is_compared_by_the_call(
    start, rig, vendor, monkeypatch, city, same
):
    monkeypatch.setattr(shadows, "_OWN_COPIES", 0)
    ours = await rig.replica(
        rig.llm('<tool_call>{"name": "go", "arguments": {"to": "Oslo"}}</tool_call>')
    )
    call = {"id": "1", "function": {"name": "go", "arguments": f'{{"to":"{city}"}}'}}
    vendor.reply = {"choices": [{"message": {"tool_calls": [call]}, "finish_reason": "stop"}]}
    pool = {"triton": [ours.option], "model_name": "m"}
    gateway = await start(TRIED, {"candidate": "vendor", "shadow": 1}, pool)
    await gateway.openai("open").chat.completions.create(
        model="chat",
        messages=[{"role": "user", "content": "Take me to Oslo."}],
        tools=[{"type": "function", "function": {"name": "go"}}],
    )
    tally = watch(gateway)
    await until(lambda: tally("vendor").compared)
    assert (tally("vendor").same, tally("vendor").signs, tally("own").signs) == (same, {}, {})


async def test_shadow_between_openai_pools_agrees(start, rig):
    ours = (await rig.vendor()).pool | {"outside": False}
    gateway = await start(TRIED, {"candidate": "vendor", "shadow": 1}, ours)
    body = {"model": "chat", "messages": [], "stream": True}
    await gateway.post("/v1/chat/completions", body, Authorization="Bearer open")
    tally = watch(gateway)
    await until(lambda: tally("vendor").agreement == 1)


async def test_doubted_pools_requests_go_to_the_standby_too_with_their_own_deadline(
    start, own, vendor
):
    basis = {"own": 1.0, "vendor": 0.0}
    gateway = await start(TRIED, {"promoted": ["vendor"], "basis": basis, "shadow": 1})
    tally = watch(gateway)
    vendor.gate.clear()
    with pytest.raises(grpc.aio.AioRpcError):
        await gateway.client.stub.ModelInfer(
            text_request("chat", "one"), timeout=0.5, metadata=[("authorization", "Bearer open")]
        )
    await until(lambda: tally("own").answered)
    assert (tally("vendor").failed, own.calls[0].remaining_s < 1.6) == (1, True)


async def test_client_that_gives_up_counts_only_if_it_was_kept_waiting(start, vendor):
    gateway = await start(TRIED, {"candidate": "vendor", "share": 0.999999}, slo={"total_ms": 400})
    tally = watch(gateway)
    vendor.gate.clear()
    for count, (waited_s, missed) in enumerate(((0, 0), (0.4, 1)), 1):
        asking = asyncio.create_task(say(gateway))
        await until(lambda count=count: len(vendor.requests) == count)
        await asyncio.sleep(waited_s)
        asking.cancel()
        await until(lambda: not gateway.leases)
        assert (tally("vendor").missed, tally("vendor").failed) == (missed, 0)


async def test_hung_shadow_holds_a_bounded_number_of_copies(start, vendor, monkeypatch):
    monkeypatch.setattr(shadows, "_OWN_COPIES", 0)
    gateway = await start(TRIED, {"candidate": "vendor", "shadow": 1})
    vendor.gate.clear()
    assert {await say(gateway) for _ in range(80)} == {"one two"}
    assert await gateway.metric("headrace_shadows_total", fate="dropped") == 16
    assert gateway.leases == 64


async def test_older_weights_never_replace_newer_ones(start):
    gateway = await start({"weight": 1000}, {"barred": ["vendor"]})
    gateway.placement.set_weights(Weights(version=0))
    assert await say(gateway) == "one two"


async def test_eager_shadow_loads_the_candidate_little_more_than_the_control(start, vendor):
    gateway = await start(TRIED, {"candidate": "vendor", "shadow": 1e-9, "is_eager": True})
    vendor.gate.clear()
    assert {await say(gateway) for _ in range(20)} == {"one two"}
    await until(lambda: gateway.leases == len(vendor.requests) >= 3)
    assert len(vendor.requests) <= 5


async def test_client_that_gives_up_long_after_others_were_answered_counts(start, vendor):
    gateway = await start(
        TRIED, {"candidate": "vendor", "share": 0.999999}, slo={"total_ms": 60_000}
    )
    tally = watch(gateway)
    await say(gateway)
    vendor.gate.clear()
    asking = asyncio.create_task(say(gateway))
    await until(lambda: len(vendor.requests) == 2)
    await asyncio.sleep(0.1 + 2.2 * top_of(max(tally("vendor").total)))
    asking.cancel()
    await until(lambda: tally("vendor").missed)
    assert sum(tally("vendor").total.values()) == 2


async def test_embedder_is_probed_for_its_vectors(rig):
    replica = await rig.replica(Embedder("vectors"))
    embedders = {"vectors": {"source": "x", "pools": {"own": {"triton": [replica.option]}}}}
    gateway = await rig.configured(embedders=embedders)
    asked = Round(
        id="", model="vectors", intent=None, pools=["own", "gone"], prompts=["abc"], max_tokens=1
    )
    assert await ask_round(gateway.process.pipeline, asked) == {"own": ["3 1"], "gone": [None]}
