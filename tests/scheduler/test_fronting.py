"""`serve --triton`: fleets of models that the gateway does not understand."""

import asyncio

import pytest
from tritonclient.grpc import service_pb2

from headrace.core.contracts.model_config import declare
from headrace.core.contracts.tensors import Tensor
from headrace.scheduler.upstreams.triton import wire
from support.client import fetch, tensor_request, text_request, token_request
from support.fake_triton import EchoLlm, Failure, Model
from support.waiting import until


async def test_request_passes_through_byte_for_byte(rig):
    replica = await rig.replica(Model("resnet"))
    gateway = await rig.front([replica])
    field_from_the_future = b"\xf8\x06\x07"
    raw = field_from_the_future + tensor_request("resnet").SerializeToString()
    infer = gateway.client.channel.unary_unary(f"/{wire.SERVICE}/ModelInfer")
    response = wire.parse_response(await infer(raw))
    assert replica.calls[0].raw == raw
    assert wire.read_outputs(response)["x"].values == (1.0, 2.0)


async def test_replicas_may_hold_different_models(rig):
    one, other = await rig.replica(Model("a")), await rig.replica(Model("b", streams=True))
    gateway = await rig.front([one, other])
    for name in "aab":
        await gateway.client.infer(tensor_request(name))
    assert (len(one.calls), len(other.calls)) == (2, 1)


async def test_sequence_stays_on_one_replica_and_in_order(rig):
    replicas = [await rig.replica(Model("rnn")) for _ in range(3)]
    gateway = await rig.front(replicas)
    requests = [tensor_request("rnn", sequence_id=1 + turn % 30) for turn in range(120)]
    await gateway.client.stream(*requests)
    for sequence in range(1, 31):
        sent = [each.id for each in requests[sequence - 1 :: 30]]
        seen = [
            [call.request.id for call in replica.calls if call.request.id in sent]
            for replica in replicas
        ]
        assert sorted(seen) == [[], [], sent]
    assert all(replica.calls for replica in replicas)


async def test_replica_that_comes_up_later_is_used(rig):
    late = await rig.replica(Model("a"))
    await late.stop()
    gateway = await rig.front([late])
    assert (await fetch(gateway.endpoints.http, "/v2/health/ready"))[0] == 503
    assert (await gateway.client.refusal(tensor_request("a")))[0] == "UNAVAILABLE"
    await late.start()
    await until(lambda: gateway.fleet.directory.hosts.get("a"))
    assert (await gateway.client.infer(tensor_request("a"))).outputs["x"] == (1.0, 2.0)
    assert (await fetch(gateway.endpoints.http, "/v2/health/ready"))[0] == 200


async def test_replica_whose_config_disagrees_is_reported_and_left_out(rig):
    odd, *usual = [await rig.replica(Model("a", weights=each)) for each in ("v2", "v1", "v1")]
    gateway = await rig.front([odd, *usual])
    await gateway.client.stream(*(tensor_request("a") for _ in range(12)))
    assert not odd.calls
    (conflict,) = (await gateway.status())["conflicts"]
    assert odd.address.grpc in conflict
    assert "parameters.weights" in conflict


def stock_repository():
    ensemble = Model("ensemble")
    ensemble.config = declare("ensemble", [], [])
    ensemble.config.ensemble_scheduling.step.add(model_name="tensorrt_llm")
    return ensemble, EchoLlm("tensorrt_llm")


async def scraped_afresh(*replicas):
    wanted = [replica.scrapes + 2 for replica in replicas]
    await until(lambda: all(each.scrapes >= n for each, n in zip(replicas, wanted, strict=True)))


async def test_others_load_on_an_ensembles_engine_is_avoided(rig):
    busy, idle = [await rig.replica(*stock_repository()) for _ in range(2)]
    busy.report("tensorrt_llm", active=40, used_blocks=50)
    idle.report("tensorrt_llm", active=0)
    gateway = await rig.front([busy, idle])
    for _ in range(10):
        await gateway.client.infer(text_request("ensemble", "hi"))
    assert (len(busy.calls), len(idle.calls)) == (0, 10)


async def test_gpu_utilization_steers_a_model_with_no_gauges(rig):
    busy, idle = [await rig.replica(Model("a")) for _ in range(2)]
    busy.metrics_page = 'nv_gpu_utilization{gpu_uuid="GPU-0"} 0.97'
    idle.metrics_page = 'nv_gpu_utilization{gpu_uuid="GPU-1"} 0.02'
    gateway = await rig.front([busy, idle])
    for _ in range(10):
        await gateway.client.infer(tensor_request("a"))
    assert not busy.calls


async def test_without_metrics_a_busy_replica_is_still_avoided_and_status_says_so(rig):
    replicas = [await rig.replica(Model("a")) for _ in range(2)]
    gateway = await rig.front(replicas)
    for replica in replicas:
        replica.models["a"].gate.clear()
    held = asyncio.create_task(gateway.client.infer(tensor_request("a")))
    await until(lambda: any(replica.calls for replica in replicas))
    free, busy = sorted(replicas, key=lambda replica: len(replica.calls))
    free.models["a"].gate.set()
    await scraped_afresh(busy)
    for _ in range(5):
        await gateway.client.infer(tensor_request("a"))
    assert (len(busy.calls), len(free.calls)) == (1, 5)
    status = await gateway.status()
    assert {replica["models"]["a"]["signal"] for replica in status["replicas"]} == {"missing"}
    held.cancel()


async def test_shared_memory_is_never_forwarded(rig):
    replica = await rig.replica(Model("a"))
    gateway = await rig.front([replica])
    request = tensor_request("a")
    request.inputs[0].parameters["shared_memory_region"].string_param = "region"
    assert (await gateway.client.refusal(request))[0] == "UNIMPLEMENTED"
    assert not replica.calls


async def test_statistics_add_up_over_replicas(rig):
    gateway = await rig.front([await rig.replica(Model("a")) for _ in range(2)])
    await gateway.client.stream(*(tensor_request("a") for _ in range(7)))
    found = await gateway.client.stub.ModelStatistics(service_pb2.ModelStatisticsRequest(name="a"))
    assert [each.inference_count for each in found.model_stats] == [7]


class SlowLlm(EchoLlm):
    async def respond(self, call):
        await asyncio.sleep(0.25)
        async for outputs in super().respond(call):
            yield outputs


async def test_whole_answer_that_passes_through_counts_its_true_tokens(rig):
    gateway = await rig.front([await rig.replica(SlowLlm("m"))], slo={"total_ms": 60_000})
    await gateway.client.infer(token_request("m", list(range(50)), 64))
    assert await gateway.metric("headrace_tokens_total", kind="output", count="exact") == 50
    assert await gateway.metric("headrace_objectives_total", met="true") == 1
    (load,) = (each.load for each in gateway.fleet.hosts("m"))
    total_s = await gateway.metric("headrace_request_duration_seconds_sum")
    assert load.pace.costs.step_s == pytest.approx(total_s / 51, rel=0.2)


async def test_prompt_that_tensorrt_llm_repeats_is_not_counted_as_output(rig):
    (model := EchoLlm("m")).config.backend = "tensorrtllm"
    model.answer = lambda prompt: [*prompt, 1, 2]
    gateway = await rig.front([await rig.replica(model)])
    request = token_request("m", [7, 8, 9], 64)
    at = [each.name for each in request.inputs].index("exclude_input_in_output")
    del request.inputs[at], request.raw_input_contents[at]
    await gateway.client.infer(request)
    assert await gateway.metric("headrace_tokens_total", kind="output") == 2


async def test_whole_text_that_passes_through_is_an_estimate_and_teaches_no_pace(rig):
    class Ensemble(Model):
        async def respond(self, call):
            yield [Tensor("text_output", "BYTES", (1,), [b"word" * 50])]

    gateway = await rig.front([await rig.replica(Ensemble("m"))], slo={"total_ms": 60_000})
    await gateway.client.infer(text_request("m", "hi", max_tokens=99))
    assert await gateway.metric("headrace_tokens_total", kind="output", count="estimated") == 50
    assert gateway.fleet.hosts("m")[0].load.pace.costs.best_step_s == 0


async def test_request_of_a_sequence_arrives_once(rig):
    gateway = await rig.front([await rig.replica(Model("rnn"))])
    await gateway.client.stream(*(tensor_request("rnn", sequence_id=1) for _ in range(5)))
    queue = gateway.placement.queue("rnn", ())
    assert (queue.arrived, queue.placed) == (5, 5)


async def test_requests_of_a_sequence_need_no_ids_of_their_own(rig):
    gateway = await rig.front([await rig.replica(Model("rnn", streams=True))])
    requests = [tensor_request("rnn", sequence_id=1) for _ in range(4)]
    for request, request_id in zip(requests, ["", "", "a", "a"], strict=True):
        request.id = request_id
    responses = [each async for each in gateway.client.stub.ModelStreamInfer(iter(requests))]
    assert [each.infer_response.id for each in responses] == ["", "", "a", "a"]


async def test_version_is_a_need(rig):
    old, new = [await rig.replica(Model("m")) for _ in range(2)]
    new.versions = ["1", "2"]
    gateway = await rig.front([old, new])
    (request := tensor_request("m")).model_version = "2"
    new.models["m"].failure = Failure("INTERNAL")
    for _ in range(6):
        await gateway.client.refusal(request)
    assert (len(old.calls), len(new.calls)) == (0, 6)
    request.model_version = "3"
    assert (await gateway.client.refusal(request))[0] == "NOT_FOUND"


async def test_stop_strings_are_not_taken_for_a_request_to_stop(rig):
    replicas = [await rig.replica(Model("m")) for _ in range(2)]
    for replica in replicas:
        replica.models["m"].config.input.add(name="stop")
    gateway = await rig.front(replicas)
    await gateway.client.infer(tensor_request("m", Tensor("stop", "BYTES", (1,), [b"end"])))
    await asyncio.sleep(0.1)
    assert sum(len(replica.calls) for replica in replicas) == 1


async def test_text_in_many_responses_is_counted_though_no_stream_was_asked_for(rig):
    class Chatty(Model):
        async def respond(self, call):
            for _ in range(40):
                yield [Tensor("text_output", "BYTES", (1,), [b"a "])]

    gateway = await rig.front([await rig.replica(Chatty("m", streams=True))])
    await gateway.client.stream(text_request("m", "hi"))
    assert await gateway.metric("headrace_tokens_total", kind="output") == 40
