"""Reranking, and the options of embeddings, through the gateway."""

import asyncio
import json

import pytest

from headrace.core.contracts import rerankers
from headrace.core.contracts.encoders import Options, write_texts
from headrace.core.contracts.tensors import Tensor
from headrace.scheduler.placement.spill import SpillCap
from headrace.scheduler.telemetry.probes import ask_round
from headrace.scheduler.telemetry.reports import Round
from headrace.scheduler.upstreams.triton import wire
from support.client import as_json, tensor_request
from support.fake_triton import CountingEmbedder, Embedder, Reranker
from support.waiting import until

DOCUMENTS = ["no", "a cat, a cat", "one cat", "none"]
ASKED = {"model": "r", "query": "cat", "documents": DOCUMENTS}
RANKED = [(1, 2), (2, 1), (0, 0), (3, 0)]
PRICE = {"usd_per_million_input_tokens": 1, "usd_per_million_output_tokens": 1}


def pooled(*replicas, **others):
    own = {"own": {"triton": [each.option for each in replicas]}} if replicas else {}
    return {"source": "some/model", "pools": own | others}


@pytest.fixture
async def served(rig):
    """A gateway, with its reranker `r` and its embedder `e`."""
    replica = await rig.replica(reranker := Reranker("r"), embedder := CountingEmbedder("e"))
    model = pooled(replica)
    return await rig.configured(rerankers={"r": model}, embedders={"e": model}), reranker, embedder


async def post(gateway, path, body, status=200):
    found, _, text = await gateway.post(path, body)
    assert found == status, text
    return json.loads(text) if status == 200 else json.loads(text)["error"]["message"]


def ranking(reply):
    return [(each["index"], each["relevance_score"]) for each in reply["results"]]


async def test_results_come_best_first_with_exact_usage_and_their_latency(served):
    gateway, *_ = served
    reply = await post(gateway, "/v1/rerank", ASKED | {"top_n": 2})
    assert reply["results"] == [{"index": at, "relevance_score": x} for at, x in RANKED[:2]]
    tokens = 4 * len("cat") + len("".join(DOCUMENTS))
    assert reply["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens}
    reply = await post(gateway, "/v1/embeddings", {"model": "e", "input": ["abc"] * 70})
    assert reply["usage"] == {"prompt_tokens": 210, "total_tokens": 210}
    for name, count in (("r", tokens), ("e", 210)):
        labels = {"model": name, "kind": "input", "count": "exact"}
        assert await gateway.metric("headrace_tokens_total", **labels) == count
        assert await gateway.metric("headrace_request_duration_seconds_count", model=name) == 1
    assert [each.id for each in (await gateway.openai().models.list()).data] == ["e", "r"]


@pytest.mark.parametrize(
    ("path", "fields", "options"),
    [
        ("/v2/rerank", {"top_n": None, "max_tokens_per_doc": 9}, Options(max_tokens_per_doc=9)),
        ("/v1/rerank", {"rank_fields": ["text"], "max_chunks_per_doc": None}, Options()),
        ("/v1/rerank", {"top_n": 99, "truncation": False}, Options(truncate=False)),
        (
            "/rerank",
            {"top_n": 0, "truncate_prompt_tokens": -1, "priority": 0},
            Options(truncate_prompt_tokens=-1),
        ),
    ],
    ids=["Cohere 2", "Cohere 1", "Jina", "vLLM"],
)
async def test_each_clients_fields_are_honoured(served, path, fields, options):
    gateway, reranker, _ = served
    assert ranking(await post(gateway, path, ASKED | fields)) == RANKED
    assert reranker.asked[-1].options == options


async def test_documents_come_back_on_request_with_their_other_fields(served):
    documents = ["no", {"text": "cat", "id": 7}]
    body = ASKED | {"documents": documents, "return_documents": True}
    results = (await post(served[0], "/v1/rerank", body))["results"]
    assert [each["document"] for each in results] == [documents[1], {"text": "no"}]


@pytest.mark.parametrize(
    ("fields", "refusal"),
    [
        ({"query": ""}, "query is empty"),
        ({"query": "a" * 40_000}, "query is too long"),
        ({"documents": []}, "'documents'"),
        ({"documents": ["a"] * 2049}, "at most 2048"),
        ({"documents": ["a", {"title": "b"}]}, "'documents.1.text'"),
        ({"documents": [{"text": "a", "image": "b"}]}, "'documents.0.image'"),
        ({"documents": [None]}, "a document is a string, or an object"),
        ({"top_n": -1}, "'top_n'"),
        ({"rank_fields": ["title"]}, "'rank_fields.0'"),
        ({"max_chunks_per_doc": 10}, "'max_chunks_per_doc'"),
        ({"use_activation": False}, "'use_activation'"),
        ({"truncate": True, "truncation": False}, "disagree"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens is 0"),
        ({"stream": True}, "'stream' is not supported"),
        ({"model": "e"}, "'e' is not a reranker; send it to /v1/embeddings"),
    ],
    ids=lambda each: str(each)[:30],
)
async def test_what_cannot_be_honoured_is_refused_by_name(served, fields, refusal):
    gateway, reranker, _ = served
    assert refusal in await post(gateway, "/v2/rerank", ASKED | fields, 400)
    assert not reranker.asked


async def test_many_documents_get_one_ranking_on_each_protocol(served):
    gateway, reranker, _ = served
    documents = ["cat " * (at * 7 % 150) for at in range(150)]
    best = sorted(range(150), key=lambda at: -len(documents[at]))[:3]
    body = {"query": "cat", "documents": documents, "top_n": 3}
    reply = await post(gateway, "/v1/rerank", body | {"model": "r"})
    assert ranking(reply) == list(zip(best, [149, 148, 147], strict=True))
    assert [len(each.documents) for each in reranker.asked] == [64, 64, 22]
    request = tensor_request("r", *rerankers.write_request(rerankers.RerankRequest(**body)))
    (streamed,) = await gateway.client.stream(request)
    for answer in (streamed, await gateway.client.infer(request)):
        assert list(answer.outputs["index"]) == best
    assert (await post(gateway, "/v2/models/r/generate", body))["index"] == best
    outputs = (await post(gateway, "/v2/models/r/infer", as_json(request)))["outputs"]
    assert {each["name"]: each["data"] for each in outputs} == {
        "index": best,
        "relevance_score": [149, 148, 147],
        "num_input_tokens": [reply["usage"]["total_tokens"]],
    }


async def test_short_request_is_served_between_the_batches_of_a_long_one(rig):
    turn, started = asyncio.Semaphore(0), []

    class OneAtATime(Reranker):
        async def respond(self, call):
            async for outputs in super().respond(call):
                started.append(self.asked[-1])
                await turn.acquire()
                yield outputs

    gateway = await rig.configured(rerankers={"r": pooled(await rig.replica(OneAtATime("r")))})
    body = ASKED | {"documents": ["long " * 2000] * 12}
    long = asyncio.create_task(post(gateway, "/v1/rerank", body))
    await until(lambda: started)
    short = asyncio.create_task(post(gateway, "/v1/rerank", ASKED))
    await until(lambda: len(started) == 2)
    turn.release(), turn.release()
    assert (ranking(await short), long.done()) == (RANKED, False)
    for _ in range(3):
        turn.release()
    assert len(ranking(await long)) == 12
    assert [len(each.documents) for each in started] == [3, 4, 3, 3, 3]


async def test_documents_count_towards_a_batch_only_as_far_as_they_are_read(rig):
    class Cutting(Reranker):
        async def respond(self, call):
            self.asked.append(asked := rerankers.read_request(wire.read_inputs(call.request)))
            count = len(asked.documents)
            yield rerankers.write_ranking(asked, [0.0] * count, 512 * count)

    model = Cutting("r")
    gateway = await rig.configured(rerankers={"r": pooled(await rig.replica(model))})
    await post(gateway, "/v1/rerank", ASKED | {"documents": ["long " * 4000] * 20})
    assert [len(each.documents) for each in model.asked] == [1, 15, 4]


async def test_one_requests_embeddings_come_from_one_pools_model(rig):
    vendors = {name: await rig.vendor() for name in "ab"}
    replica = await rig.replica(model := CountingEmbedder("e"))
    pools = {name: each.pool | {"weight": 1} for name, each in vendors.items()}
    pools["own"] = {"triton": [replica.option], "weight": 1}
    gateway = await rig.configured(embedders={"e": pooled(**pools)})
    calls, seen = [model.options, *(each.requests for each in vendors.values())], set()
    while len(seen) < 3:
        await post(gateway, "/v1/embeddings", {"model": "e", "input": ["a"] * 64 * 6})
        counts = list(map(len, calls))
        assert sorted(counts) == [0, 0, 6]
        seen.add(counts.index(6))
        for each in calls:
            each.clear()


async def test_embeddings_whose_build_is_lost_begin_again_elsewhere(rig, monkeypatch):
    class Lasting(CountingEmbedder):
        async def respond(self, call):
            if len(self.options) == 2:
                is_stuck.set()
                await asyncio.Event().wait()
            async for outputs in super().respond(call):
                yield outputs

    is_stuck, charged = asyncio.Event(), []
    monkeypatch.setattr(SpillCap, "settle", lambda _, __, usage: charged.append(usage))
    old, vendor = await rig.replica(Lasting("e")), await rig.vendor()
    other = vendor.pool | {"weight": 0, "spill": {"max_usd_per_hour": 9}, "price": PRICE}
    pools = pooled(own={"triton": [old.option], "weight": 1}, other=other)
    gateway = await rig.configured(embedders={"e": pools})
    body = {"model": "e", "input": ["abc"] * 200}
    asking = asyncio.create_task(post(gateway, "/v1/embeddings", body))
    await is_stuck.wait()
    await old.stop()
    found = [(each["index"], each["embedding"]) for each in (await asking)["data"]]
    assert len(list(filter(None, charged))) == len(vendor.requests) == 4
    (alone,) = (await post(gateway, "/v1/embeddings", body | {"input": "abc"}))["data"]
    assert alone["embedding"] != [1, 1]
    assert found == [(at, alone["embedding"]) for at in range(200)]


async def test_one_ranking_never_mixes_the_scores_of_two_kinds_of_server(rig):
    model, vendor = Reranker("r"), await rig.vendor()
    model.score = lambda *_: -5.0
    other = vendor.pool | {"outside": False}
    pools = {"own": {"triton": [(await rig.replica(model)).option], "weight": 1}}
    gateway = await rig.configured(rerankers={"r": pooled(**pools, vllm=other | {"weight": 1})})
    seen = set()
    while len(seen) < 2:
        reply = await post(gateway, "/v1/rerank", ASKED | {"documents": ["cat"] * 1000})
        (score,) = {score for _, score in ranking(reply)}
        seen.add(score)
    assert seen == {-5, 1}


async def test_one_ranking_never_mixes_the_scores_of_two_vendors(rig):
    vendors = {name: await rig.vendor() for name in "ab"}
    pools = {name: each.pool | {"weight": 1} for name, each in vendors.items()}
    gateway = await rig.configured(rerankers={"r": {"pools": pools}})
    body = {"query": "cat", "documents": ["no"] * 999 + ["cat"], "top_n": 1}
    assert (await post(gateway, "/v2/models/r/generate", body))["index"] == 999
    assert sorted(len(each.requests) for each in vendors.values()) == [0, 1]


async def test_ranking_whose_build_is_lost_begins_again_elsewhere_and_is_paid_for_once(rig):
    class Lasting(Reranker):
        async def respond(self, call):
            if len(self.asked) == 2:
                is_stuck.set()
                await asyncio.Event().wait()
            async for outputs in super().respond(call):
                yield outputs

    is_stuck, model, vendor = asyncio.Event(), Lasting("r"), await rig.vendor()
    model.score = lambda *_: -5.0
    replica = await rig.replica(model)
    own = {"triton": [replica.option], "weight": 1}
    other = vendor.pool | {"weight": 0, "spill": {"max_usd_per_hour": 9}, "price": PRICE}
    gateway = await rig.configured(rerankers={"r": pooled(own=own, vendor=other)})
    asking = asyncio.create_task(post(gateway, "/v1/rerank", ASKED | {"documents": ["cat"] * 200}))
    await is_stuck.wait()
    await replica.stop()
    reply = await asking
    assert ranking(reply) == [(at, 1) for at in range(200)]
    assert reply["usage"]["total_tokens"] == 11 * 200


@pytest.mark.parametrize("scores", [[float("nan"), 1], [1]], ids=["not finite", "too few"])
async def test_wrong_scores_are_the_replicas_failure(rig, scores):
    class Wrong(Reranker):
        async def respond(self, call):
            yield [rerankers.INDEX.of(*range(len(scores))), rerankers.SCORE.of(*scores)]

    gateway = await rig.configured(rerankers={"r": pooled(await rig.replica(Wrong("r")))})
    status, *_ = await gateway.post("/v1/rerank", ASKED | {"documents": ["a", "b"]})
    assert status >= 500


async def test_openai_pool_gets_the_body_as_it_came_and_serves_tritons_clients(rig):
    vendor = await rig.vendor()
    gateway = await rig.configured(rerankers={"r": {"pools": {"vllm": vendor.pool}}})
    reply = await post(gateway, "/rerank", ASKED | {"novelty": 1})
    assert vendor.requests[-1][0] == ASKED | {"model": "theirs", "novelty": 1}
    assert (ranking(reply), reply["results"][0]["document"]) == (RANKED, {"text": DOCUMENTS[1]})
    assert await gateway.metric("headrace_tokens_total", kind="input", count="exact") == 44
    body = {"query": "cat", "documents": DOCUMENTS, "top_n": 2, "truncate": True}
    assert (await post(gateway, "/v2/models/r/generate", body))["index"] == [1, 2]
    assert vendor.requests[-1][0]["truncate_prompt_tokens"] == -1


async def test_pool_with_no_traffic_beside_an_openai_pool_breaks_no_call(rig):
    vendor, replica = await rig.vendor(), await rig.replica(Reranker("r"), Embedder("e"))
    pools = {"own": {"triton": [replica.option], "weight": 0}, "vllm": vendor.pool | {"weight": 1}}
    gateway = await rig.configured(
        rerankers={"r": pooled(**pools)}, embedders={"e": pooled(**pools)}
    )
    for path, body in (
        ("/v1/embeddings", {"model": "e", "input": [[5, 6]]}),
        ("/v1/embeddings", {"model": "e", "input": ["a"], "dimensions": 2}),
        ("/v1/embeddings", {"model": "e", "input": ["a"], "add_special_tokens": False}),
        ("/v1/embeddings", {"model": "e", "input": ["a"], "prompt_name": "query"}),
        ("/v1/rerank", ASKED | {"use_activation": False}),
        ("/v1/rerank", ASKED | {"max_tokens_per_doc": 9}),
    ):
        await post(gateway, path, body)
        assert vendor.requests[-1][0] == body | {"model": "theirs"}


async def test_vllm_beside_our_own_pool_is_told_to_cut_long_documents_as_ours_does(rig):
    vendor, replica = await rig.vendor(), await rig.replica(Reranker("r"))
    vendor.models = 200, {"data": [{"id": "r", "owned_by": "vllm"}]}
    own = {"triton": [replica.option], "weight": 0}
    pools = pooled(own=own, vllm={"openai": {"urls": [vendor.url]}, "weight": 1})
    gateway = await rig.configured(rerankers={"r": pools})
    for fields, sent in (({}, {"truncate_prompt_tokens": -1}), ({"truncate": False}, {})):
        assert ranking(await post(gateway, "/v1/rerank", ASKED | fields)) == RANKED
        assert vendor.requests[-1][0] == ASKED | sent


async def test_probes_of_a_rollout_get_scores(served):
    asked = Round(id="1", model="r", intent=None, pools=["own"], prompts=["xy xy xy"], max_tokens=1)
    assert await ask_round(served[0].process.pipeline, asked) == {"own": ["2 0 0 0"]}


async def test_embeddings_options_reach_each_batch_on_each_protocol(served):
    gateway, _, embedder = served
    fields = {"dimensions": 3, "truncate": True, "prompt_name": "query"}
    reply = await post(gateway, "/v1/embeddings", {"model": "e", "input": ["a"] * 65} | fields)
    assert [len(each["embedding"]) for each in reply["data"]] == [3] * 65
    reply = await post(gateway, "/v2/models/e/generate", {"text_input": ["a", "bc"]} | fields)
    assert reply["num_input_tokens"] == [1, 2]
    assert embedder.options == [Options(**fields)] * 3
    uneven = Tensor("dimensions", "INT32", (2, 1), [2, 3])
    _, refusal = await gateway.client.refusal(tensor_request("e", write_texts(["a", "b"]), uneven))
    assert "dimensions must be the same for all" in refusal


async def test_embedder_that_the_first_release_wrote_serves_and_says_what_it_lacks(rig):
    gateway = await rig.configured(embedders={"e": pooled(await rig.replica(Embedder("e")))})
    body = {"model": "e", "input": "abc"}
    reply = await post(gateway, "/v1/embeddings", body)
    assert (reply["data"][0]["embedding"], reply["usage"]["estimated"]) == ([3, 1], True)
    refusal = await post(gateway, "/v1/embeddings", body | {"dimensions": 1}, 400)
    assert refusal == "e takes no dimensions until its pool is built again"


@pytest.mark.parametrize(
    ("body", "refusal"),
    [
        ({"input": [[9906, 1917], [15339]]}, "set check_embedding_ctx_length=False"),
        ({"input": [9906, 1917]}, "set check_embedding_ctx_length=False"),
        ({"input": [[9906] * 500] * 1000}, "set check_embedding_ctx_length=False"),
        ({"input": ["a", "b", ""]}, "input is empty at index 2"),
        ({"input": []}, "at least 1 item"),
        ({"input": ["a"] * 2049}, "at most 2048 items"),
        ({"input": "a", "dimensions": 0}, "'dimensions'"),
        ({"input": "a", "model": "r"}, "'r' is not an embedder; send it to /v1/rerank"),
    ],
    ids=lambda each: str(each)[:30],
)
async def test_embeddings_refusal_names_the_way_out(served, body, refusal):
    assert refusal in await post(served[0], "/v1/embeddings", {"model": "e"} | body, 400)
