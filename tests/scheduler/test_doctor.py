"""`headrace doctor --url`: each check fails on a replica with its fault, and on no other."""

import asyncio
import json
import os
from contextlib import AsyncExitStack
from dataclasses import replace
from urllib.parse import quote

import aiohttp
import pytest
import trustme
from aiohttp import web

from headrace.control.checkup import report, run
from headrace.control.checkup.run import NOT_REACHED, Options, check_fleet
from headrace.core.contracts import encoders
from headrace.core.contracts.model_config import declare
from headrace.core.contracts.tensors import Tensor
from headrace.core.errors import SetupError
from support.fake_triton import Classifier, EchoLlm, Embedder, Model, Reranker
from support.models import ENCODER, SMALL
from support.sampling_server import SamplingServer
from support.served import headrace, serving

QUICK = Options(gauge_wait_s=0.4)
SETTINGS = (
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "stop",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "min_tokens",
    "ignore_eos",
    "max_tokens",
    "response_format",
)
HI = {"model": "chat", "prompt": "Hi", "max_tokens": 1}
SILENCE = object()


class Server(SamplingServer):
    """`instead` sees each request first, and may give a reply, or SILENCE."""

    def __init__(self, *faults, instead=lambda _: None, **options):
        super().__init__(*faults, **options)
        self._instead = instead

    async def _answer(self, request):
        if (reply := self._instead(await request.json())) is SILENCE:
            await asyncio.Event().wait()
        return await super()._answer(request) if reply is None else reply


def error(status, **headers):
    return web.json_response({"error": {"message": "no"}}, status=status, headers=headers)


def on(field, reply, *args):
    return lambda body: reply(*args) if field in body else None


@pytest.fixture
async def start():
    async with AsyncExitStack() as running:

        async def start(*faults, **options):
            return await running.enter_async_context(Server(*faults, **options))

        yield start


def chat(**pools):
    urls = {name: {"openai": {"urls": [x.url for x in each]}} for name, each in pools.items()}
    return {"chat": {"pools": urls}}


def named(server, pool="own"):
    return f"chat/{pool}@{server.url}"


def route(replica, path="v1/completions"):
    return f"/admin/models/chat/replicas/{quote(replica, safe='')}/{path}"


async def examine(gateway, options=QUICK):
    _, exams = await check_fleet(gateway.endpoints.http, options)
    return {(each.target.model, each.target.replica): each.findings for each in exams}


async def reported(gateway, options=QUICK):
    return report.as_data(*await check_fleet(gateway.endpoints.http, options), took_s=0)


def having(verdict, findings):
    return {name for name, each in findings.items() if each.verdict == verdict}


async def test_healthy_fleet_passes_though_it_drifts_refuses_and_has_two_builds(rig, start):
    plain, drifting, busy = await start(), await start("drifts"), await start("busy")
    strict = await start(refuses=("top_k", "ignore_eos"), weights="of another build")
    gateway = await rig.configured(models=chat(own=[plain, drifting, busy], new=[strict]))
    found = await examine(gateway)

    assert not any(having("fail", each) for each in found.values())
    assert having("ok", found["chat", named(plain)]) == {
        *SETTINGS,
        *("serving", "answers", "chat", "streams", "peers", "load", "cancel", "temperature 0"),
    }
    assert found["chat", named(drifting)]["peers"].verdict == "ok"
    assert having("unknown", found["chat", named(busy)]) == {"cancel", "context"}
    assert having("refused", found["chat", named(strict, "new")]) == {"top_k", "ignore_eos"}
    assert found["chat", named(strict, "new")]["peers"].verdict == "unknown"
    assert plain.most_active == 1
    assert gateway.leases == 0


async def test_each_fault_fails_its_own_check_and_no_other(rig, start):
    faults = {each: each for each in SETTINGS if each != "max_tokens"} | {
        "always samples": "temperature 0",
        "buffers": "streams",
        "drops spaces": "streams",
        "dead gauge": "load",
        "no metrics": "load",
        "ignores cancels": "cancel",
        "fails": "answers",
    }
    servers = {fault: await start(fault) for fault in faults}
    damaged, endless = await start(weights="damaged"), await start("max_tokens")
    gateway = await rig.configured(models=chat(own=[*servers.values(), damaged], other=[endless]))
    found = await examine(gateway)

    failed = {fault: having("fail", found["chat", named(x)]) for fault, x in servers.items()}
    assert failed == {fault: {check} for fault, check in faults.items()}
    assert having("fail", found["chat", named(damaged)]) == {"peers"}
    assert "max_tokens" in having("fail", found["chat", named(endless, "other")])
    # With no sampling to narrow, or gauge to fall, there is no evidence.
    assert having("unknown", found["chat", named(servers["temperature"])]) >= {"top_k", "seed"}
    assert "cancel" in having("unknown", found["chat", named(servers["dead gauge"])])


async def test_drift_does_not_pass_for_a_penalty(rig, start):
    server = await start("drifts", "presence_penalty")
    (findings,) = (await examine(await rig.configured(models=chat(own=[server])))).values()
    assert findings["presence_penalty"].verdict == "unknown"


class Lookahead(EchoLlm):
    """An engine that is greedy whatever it is asked, and ends in silence at its own context."""

    def __init__(self, context_tokens, shift=0):
        super().__init__("chat")
        self._context_tokens = context_tokens
        self._shift = shift

    def answer(self, prompt):
        first = 1000 + len(prompt) + self._shift
        return list(range(first, first + self._context_tokens - len(prompt)))


async def test_token_engine_that_ignores_sampling_cuts_early_or_has_other_weights(rig):
    models = [Lookahead(128), Lookahead(120), Lookahead(128, shift=500)]
    replicas = [await rig.replica(each) for each in models]
    pools = {"p": {"triton": [each.option for each in replicas]}}
    llm = {"source": SMALL, "context_tokens": 128, "pools": pools}
    found = await examine(await rig.loaded(models={"chat": llm}))
    sound, short, other = (found["chat", each.address.grpc] for each in replicas)

    assert having("fail", sound) >= {"temperature", "bad_words", "presence_penalty"}
    assert having("ok", sound) >= {"context", "peers", "stop"}
    assert having("fail", short) - having("fail", sound) == {"context"}
    assert having("fail", other) - having("fail", sound) == {"peers"}


async def test_lookahead_that_its_config_states_is_refused_and_no_failure(rig):
    (model := Lookahead(128)).config.backend = "tensorrtllm"
    model.config.parameters["decoding_mode"].string_value = "lookahead"
    (replica := await rig.replica(model)).report("other", 0)
    (findings,) = (await examine(await rig.serve([replica]))).values()
    assert having("refused", findings) >= {"temperature", "top_p", "seed", "bad_words"}
    assert not having("fail", findings)


class Turned(Embedder):
    def __init__(self, row):
        super().__init__("embed")
        self._row = row

    async def respond(self, call):
        async for (tensor,) in super().respond(call):
            values = [value for length in tensor.values[::2] for value in self._row(length)]
            yield [replace(tensor, values=values)]


async def test_embedders_and_ordinary_models(rig):
    rows = [lambda n: (n, 1), lambda n: (n, 1.001), lambda n: (1, n), lambda _: (1, 1)]
    replicas = [await rig.replica(Turned(row), Model("plain")) for row in rows]
    replicas[0].metrics_page = 'nv_inference_pending_request_count{model="plain",version="1"} 0'
    pools = {"p": {"triton": [each.option for each in replicas]}}
    found = await examine(
        await rig.configured(embedders={"embed": {"source": ENCODER, "pools": pools}})
    )

    failed = [having("fail", found["embed", each.address.grpc]) - {"load"} for each in replicas]
    assert failed == [set(), set(), {"peers"}, {"answers"}]
    assert having("ok", found["plain", replicas[0].address.grpc]) == {"serving", "load"}
    assert found["plain", replicas[0].address.grpc]["answers"].verdict == "unknown"
    assert not any(call.request.model_name == "plain" for each in replicas for call in each.calls)


async def test_rerankers_are_compared_on_triton_and_found_on_an_openai_server(rig):
    models = [Reranker("r") for _ in range(4)]
    for model, weight in zip(models, (1, 1.001, 3, 0), strict=True):
        model.score = lambda _, document, weight=weight: weight * document.count("station")
    replicas = [await rig.replica(each) for each in models]
    pools = {"p": {"triton": [each.option for each in replicas]}}
    found = await examine(await rig.configured(rerankers={"r": {"source": "a/b", "pools": pools}}))
    failed = [having("fail", found["r", each.address.grpc]) - {"load"} for each in replicas]
    assert failed == [set(), set(), {"peers"}, {"answers"}]

    vendor = await rig.vendor()
    results = [{"index": at, "relevance_score": 1 / (1 + at)} for at in range(3)]
    vendor.reply = lambda body, _: {"results": results} if "query" in body else error(400)
    (checks,) = (await examine(await rig.front([vendor]), replace(QUICK, vendors=True))).values()
    assert checks["answers"].verdict == "ok"


class Stubborn(Classifier):
    async def respond(self, call):
        yield [Tensor("intent", "BYTES", (1, 1), [b"chat"])]


async def test_classifier_is_compared_and_the_gateways_own_names_are_not_checked(rig):
    classifiers = [Classifier(), Classifier(), Stubborn()]
    for each in classifiers:
        each.config = declare("classifier", encoders.INPUTS.values(), [encoders.INTENT])
    replicas = [
        await rig.replica(EchoLlm("small"), each, Model("ensemble")) for each in classifiers
    ]
    pools = {"p": {"triton": [each.option for each in replicas]}}
    intents = {name: {"model": "small", "examples": [name]} for name in ("chat", "grammar")}
    gateway = await rig.configured(
        models={"small": {"source": SMALL, "pools": pools}}, intents=intents
    )
    found = await examine(gateway, replace(QUICK, models=["classifier"]))
    verdicts = [found["classifier", each.address.grpc]["peers"].verdict for each in replicas]
    assert verdicts == ["ok", "ok", "fail"]
    with pytest.raises(SetupError, match="has no model 'ensemble'"):
        await examine(gateway, replace(QUICK, models=["ensemble"]))


async def test_tls_variables_are_honoured(rig, start, tmp_path, monkeypatch):
    (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    pem = str(tmp_path / "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    settings = {"tls": {"certificate": pem, "private_key": pem}}
    gateway = await rig.configured(gateway=settings, models=chat(own=[await start(owner="x")]))
    with pytest.raises(SetupError, match="certificate verify failed"):
        await check_fleet(f"https://{gateway.endpoints.http}", QUICK)
    monkeypatch.setenv("HEADRACE_TLS_CA", str(tmp_path / "ca.pem"))
    (findings,) = (await examine(gateway)).values()
    assert findings["answers"].verdict == "ok"


async def test_vendor_gets_one_tiny_request_unless_asked(rig, start):
    vendor = await start(owner="system")
    gateway = await rig.configured(
        models={"chat": {"pools": {"v": {"openai": {"url": vendor.url}}}}}
    )
    (findings,) = (await examine(gateway)).values()
    assert [each["max_tokens"] for each in vendor.bodies] == [1]
    assert (having("ok", findings), having("unknown", findings)) == (
        {"serving", "answers"},
        {"the rest"},
    )

    (findings,) = (await examine(gateway, replace(QUICK, vendors=True))).values()
    assert having("ok", findings) >= set(SETTINGS)

    vendor.faults.add("fails")
    vendor.bodies.clear()
    (findings,) = (await examine(await rig.front([vendor]))).values()
    assert (having("fail", findings), len(vendor.bodies)) == ({"answers"}, 1)


async def test_hung_and_absent_replicas_fail_and_what_is_left_is_named(rig, start, monkeypatch):
    hung, absent = [await start("hangs") for _ in range(3)], await rig.replica(Model("x"))
    await absent.stop()
    models = chat(own=hung) | {
        "gone": {"source": SMALL, "pools": {"p": {"triton": [absent.option]}}}
    }
    gateway = await rig.configured(models=models)

    found = await examine(gateway, replace(QUICK, patience_s=0.5, replicas=[named(hung[0])]))
    assert [having("fail", each) for each in found.values()] == [{"answers"}]
    assert [len(each.bodies) for each in hung] == [1, 0, 0]

    monkeypatch.setattr(run, "AT_ONCE", 2)
    found = await examine(gateway, replace(QUICK, timeout_s=0.5))
    assert sum(len(each.bodies) for each in hung) == 1 + 2
    assert having("fail", found["gone", absent.address.grpc]) == {"serving"}
    assert {found["chat", named(each)]["seed"] for each in hung} == {NOT_REACHED}


async def test_named_replica_alone_is_asked_and_is_not_judged_by_it(rig, start):
    broken, sound = await start("fails"), await start()
    gateway = await rig.configured(models=chat(own=[broken], new=[sound]))
    for _ in range(6):
        assert (await gateway.post(route(named(sound, "new")), HI))[0] == 200
        assert (await gateway.post(route(named(broken)), HI))[0] == 500
    assert (await gateway.post(route("nobody"), HI))[0] == 404

    assert (len(broken.bodies), len(sound.bodies)) == (6, 6)
    health = gateway.fleet.replicas[named(broken)].load.models["chat"].health
    assert (health.ejected, health.is_failing, health.avoided_until_s) == (False, False, 0)
    assert gateway.process.tallies.take() == {}
    assert {row.purpose for row in gateway.ledger()} == {"probe"}
    assert gateway.leases == 0


async def test_only_an_admin_may_name_a_replica_and_not_against_inside_only(
    rig, start, keys, monkeypatch
):
    outside, own = await start(), await start()
    models = chat(own=[outside])
    models["mine"] = {"pools": {"p": {"openai": {"urls": [own.url]}, "outside": False}}}
    settings = keys(user={}, admin={"admin": True}, bank={"admin": True, "inside_only": True})
    gateway = await rig.configured(gateway=settings, models=models)

    async def status(key, path):
        return (await gateway.post(path, HI, Authorization=f"Bearer {key}"))[0]

    path = route(named(outside))
    assert [await status(key, path) for key in ("nobody", "user", "bank")] == [401, 403, 403]
    by_way_of_own = route(f"mine/p@{own.url}").replace("/chat/", "/mine/")
    assert await status("bank", by_way_of_own) == 503
    assert outside.bodies == []
    assert await status("admin", path) == 200
    monkeypatch.setenv("HEADRACE_API_KEY", "user")
    with pytest.raises(SetupError, match="put an admin key") as refusal:
        await examine(gateway)
    assert "localhost" not in str(refusal.value)


async def test_command_reports_through_several_workers_and_shows_no_key(start, keys, tmp_path):
    sound, deaf, key = await start(), await start("top_p"), "a-secret-of-an-admin"
    settings = keys(**{key: {"admin": True}}) | {"workers": 2}
    config = {"gateway": settings, "models": chat(own=[sound, deaf])}

    def check():
        with serving(tmp_path, config=config) as served:
            url, env = f"http://{served.http}/v1", os.environ | {"HEADRACE_API_KEY": key}
            return (
                headrace("doctor", "--url", url, env=env),
                headrace("doctor", "--url", url, "--json", "--replica", named(sound), env=env),
            )

    text, data = await asyncio.to_thread(check)
    assert text.returncode == 1, text.stderr
    assert "workers: 2" in text.stdout
    failure = text.stdout.partition("FAIL ")[2].splitlines()
    assert failure[0].startswith("top_p: with top_p 0.0001")
    assert failure[1] == f"    chat on {named(deaf)}"
    assert "ignores it" in failure[2]
    assert key not in text.stdout + text.stderr + data.stdout
    (replica,) = json.loads(data.stdout)["replicas"]
    assert (data.returncode, replica["kind"]) == (0, "vllm")
    assert replica["checks"]["cancel"]["verdict"] == "ok"


def assert_incomplete(data, reason):
    assert (data["ok"], data["counts"]["fail"]) == (False, 0)
    assert any("INCOMPLETE" in line and reason in line for line in report.as_lines(data))


async def test_silence_fails_any_check_and_a_busy_replica_is_asked_again(rig, start):
    turns, refusals = iter(range(3)), [error(429, **{"retry-after-ms": "1"})]
    dying = await start(instead=lambda _: SILENCE if next(turns, None) is None else None)
    mute = await start(instead=on("stream", lambda: SILENCE))
    busy = await start(instead=lambda _: refusals.pop() if refusals else None)
    gateway = await rig.configured(models=chat(own=[dying, mute, busy]))
    found = await examine(gateway, replace(QUICK, patience_s=0.5))

    failed = [having("fail", found["chat", named(each)]) for each in (dying, mute, busy)]
    assert failed == [{"chat"}, {"streams", "load"}, set()]
    assert "hangs" in found["chat", named(mute)]["streams"].advice
    assert having("ok", found["chat", named(busy)]) >= {"answers", *SETTINGS}


async def test_check_that_a_key_a_429_or_the_deadline_stops_is_incomplete(
    rig, start, keys, monkeypatch
):
    sound, hung = await start(), await start("hangs")
    full = await start(instead=lambda _: error(429, **{"retry-after": "60"}))
    limits = {"any": {}, "slow": {"requests_per_minute": 3}, "narrow": {"models": ["other"]}}
    settings = keys(**{name: {"admin": True} | each for name, each in limits.items()})
    gateway = await rig.configured(gateway=settings, models=chat(own=[sound, hung, full]))
    for key, server, timeout_s, reason in [
        ("slow", sound, 5, "over its limit"),
        ("narrow", sound, 5, "HTTP 40"),
        ("any", full, 5, "HTTP 429"),
        ("any", hung, 0.3, "time ran out"),
    ]:
        monkeypatch.setenv("HEADRACE_API_KEY", key)
        options = replace(QUICK, replicas=[named(server)], timeout_s=timeout_s)
        assert_incomplete(await reported(gateway, options), reason)


@pytest.mark.parametrize("lost_at", ["prompt", "seed"])
async def test_lost_gateway_makes_the_check_incomplete(rig, start, monkeypatch, lost_at):
    connections, connect = [], aiohttp.TCPConnector.connect

    async def remember(*args, **options):
        connections.append(await connect(*args, **options))
        return connections[-1]

    server = await start(instead=on(lost_at, lambda: connections[-1].transport.abort()))
    gateway = await rig.configured(models=chat(own=[server]))
    monkeypatch.setattr(aiohttp.TCPConnector, "connect", remember)
    assert_incomplete(await reported(gateway), "the connection to the gateway failed")


@pytest.mark.parametrize("vendors", [False, True])
async def test_llama_cpp_encoder_is_an_embedder_though_it_gives_500_for_text(rig, start, vendors):
    def only_embeds(body):
        rows = [{"index": n, "embedding": [n, 1]} for n in range(3)]
        return web.json_response({"data": rows}) if "input" in body else error(500)

    servers = {
        "encoder": await start(instead=only_embeds, owner="llamacpp"),
        "crashed": await start("fails", owner="llamacpp"),
        "vllm": await start(instead=only_embeds),
    }
    pools = {x: {"openai": {"urls": [each.url]}, "outside": True} for x, each in servers.items()}
    pools["unlisted"] = {"openai": {"url": servers["encoder"].url}}
    gateway = await rig.configured(models={"chat": {"pools": pools}})
    found = await examine(gateway, replace(QUICK, vendors=vendors))
    verdicts = [found["chat", named(x, name)]["answers"].verdict for name, x in servers.items()]
    assert verdicts == ["ok", "fail", "fail"]
    unlisted = found["chat", "chat/unlisted"]["answers"]
    assert unlisted.verdict == "ok" if vendors else "--vendors" in unlisted.advice


async def test_chat_is_checked_and_compared_and_advice_follows_the_cause(rig, start):
    def says(text, prompt_tokens):
        choice = {"message": {"content": text}, "finish_reason": "length"}
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 2}
        return web.json_response({"choices": [choice], "usage": usage})

    def says_paris(body):
        return says("Paris", 9) if "messages" in body and "response_format" not in body else None

    cases = [
        (on("messages", says, "", 9), "chat", "chat template"),
        (on("messages", error, 500), "chat", "replica's own error"),
        (on("messages", says, "<|im_end|>", 9), "peers", "chat template"),
        (on("messages", says, "Paris", 30), "peers", "chat template"),
        (on("messages", error, 400), "peers", "chat template"),
        (on("model", error, 401), "answers", "the pool's key"),
    ]
    faulty = [await start("no metrics", instead=each[0]) for each in cases]
    sound = [await start("no metrics", instead=says_paris) for _ in "ab"]
    crashing = await start("no metrics", instead=on("seed", error, 500))
    base = await start(instead=on("messages", error, 400))
    models = chat(own=faulty + sound, crashing=[crashing], base=[base])
    data = await reported(await rig.configured(models=models))
    advised = {
        each["replica"]: {name: x["advice"] for name, x in each["checks"].items() if "advice" in x}
        for each in data["replicas"]
    }

    for server, (_, check, advice) in zip(faulty, cases, strict=True):
        assert advice in advised[named(server)][check]
    assert [set(advised[named(each)]) for each in sound] == [{"load"}, {"load"}]
    assert "replica's own error" in advised[named(crashing, "crashing")]["seed"]
    assert (advised[named(base, "base")], data["incomplete"]) == ({}, [])


@pytest.mark.parametrize("said", [{"content": None, "reasoning": "Hm"}, {"content": '{\n  "fr'}])
async def test_schema_that_a_short_answer_did_not_reach_is_no_failure(rig, start, said):
    reply = {"choices": [{"message": said, "finish_reason": "length"}]}
    server = await start(instead=on("response_format", web.json_response, reply))
    (findings,) = (await examine(await rig.configured(models=chat(own=[server])))).values()
    assert findings["response_format"].verdict == "unknown"


async def test_adapters_are_asked_where_they_are_held_and_one_that_none_holds_fails(rig, start):
    broken = await start(
        adapters=["sql"], instead=lambda body: error(500) if body["model"] == "sql" else None
    )
    sound, bare = await start(adapters=["sql", "not ours"]), await start()
    models = chat(own=[sound, broken, bare])
    models["chat"]["adapters"] = {"sql": "acme/sql", "poems": "acme/poems"}
    found = await examine(await rig.configured(models=models))

    assert found["chat", named(sound)]["adapters"].verdict == "ok"
    assert {body["model"] for body in sound.bodies} == {"chat", "sql"}
    assert having("fail", found["chat", named(broken)]) == {"adapters"}
    assert "adapters" not in found["chat", named(bare)]
    assert found["poems", ""]["serving"].detail == "no replica of chat holds this adapter"
