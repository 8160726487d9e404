"""Replicas that die, stall, fail and refuse. Clients that leave are in test_streams.py."""

import asyncio

import pytest

from headrace.scheduler.pipeline import attempts
from headrace.scheduler.upstreams.triton.calls import TokenCall
from support.client import tensor_request, text_request, token_request
from support.fake_triton import CountingLlm, Failure, Model
from support.models import SMALL
from support.waiting import until


@pytest.fixture
async def replicas(rig):
    return [await rig.replica(CountingLlm("small")) for _ in range(3)]


def real_calls(replica):
    """Less the gateway's probes, whose prompt is one token."""
    return [call for call in replica.calls if call.asked.prompt != [0]]


def holder(replicas):
    return next((each for each in replicas if any(call.open for call in real_calls(each))), None)


def ask(gateway, **inputs):
    return asyncio.create_task(
        gateway.client.stream(text_request("small", "one two", stream=True, **inputs))
    )


async def break_in_mid_stream(replicas):
    for replica in replicas:
        replica.models["small"].pause_at = 5
    victim = await until(lambda: holder(replicas))
    await until(lambda: victim.open_calls[0].responses == 5)
    await asyncio.sleep(0.05)
    for replica in replicas:
        replica.models["small"].pause_at = None
    await victim.stop()


async def test_stream_whose_replica_dies_continues_exactly(rig, replicas):
    gateway = await rig.serve(replicas)
    (whole,) = await ask(gateway, max_tokens=12)
    broken = ask(gateway, max_tokens=12)
    await break_in_mid_stream(replicas)
    (answer,) = await broken
    assert (answer.text, answer.outputs) == (whole.text, whole.outputs)
    assert await gateway.metric("headrace_retries_total", kind="resume") == 1
    assert gateway.leases == 0


async def test_stream_that_cannot_be_resumed_exactly_ends_in_an_error(rig, replicas):
    for replica in replicas:  # as TensorRT-LLM, which would take the tokens so far for prompt
        inputs = replica.models["small"].config.input
        inputs.remove(next(each for each in inputs if each.name == "num_answered_tokens"))
    broken = ask(await rig.serve(replicas), presence_penalty=1.0)
    await break_in_mid_stream(replicas)
    (answer,) = await broken
    assert (answer.parameters["error_code"], len(answer.pieces)) == ("UNAVAILABLE", 5)


async def test_failing_replica_is_hidden_ejected_and_probed_back(rig, replicas):
    (failing := replicas[0].models["small"]).failure = Failure("INTERNAL")
    gateway = await rig.serve(replicas, gateway={"policy": "round-robin"})
    for _ in range(30):
        assert (await gateway.client.infer(text_request("small", "hi there"))).text
    assert len(real_calls(replicas[0])) == 3
    failing.failure = None

    async def is_back():
        return not await gateway.metric("headrace_replica_ejected")

    await until(is_back)
    assert replicas[0].calls[-1].asked.prompt == [0]


async def test_whole_pool_is_never_ejected(rig, replicas):
    for replica in replicas:
        replica.models["small"].failure = Failure("INTERNAL")
    gateway = await rig.serve(replicas)
    for _ in range(5):
        await gateway.client.refusal(text_request("small", "hi there"))
    replicas[1].models["small"].failure = None
    assert (await gateway.client.infer(text_request("small", "hi there"))).text


async def test_replica_that_accepts_and_never_answers_loses_its_requests(rig, replicas):
    replicas[0].models["small"].gate.clear()
    replicas[0].metrics_page = 'nv_gpu_utilization{gpu_uuid="a"} 1'
    gateway = await rig.serve(replicas, gateway={"policy": "round-robin", "stall_timeout_s": 1})
    answers = await gateway.client.stream(*(text_request("small", "hi there") for _ in range(6)))
    assert all(answer.text for answer in answers)
    await until(lambda: [call.cancelled for call in real_calls(replicas[0])] == [True, True])
    assert await gateway.metric("headrace_replica_ejected") == 1


async def test_long_silent_answer_is_left_alone_while_its_engine_steps(rig, replicas):
    (only := replicas[0]).models["small"].gate.clear()
    gateway = await rig.serve([only], gateway={"stall_timeout_s": 1})
    call = asyncio.create_task(gateway.client.infer(text_request("small", "hi there")))
    for step in range(1, 25):  # through several health checks, too
        only.report("small", active=1)
        only.metrics_page += (
            f'\nnv_trt_llm_general_metrics{{model="small",general_type="iteration_counter"}} {step}'
        )
        await asyncio.sleep(0.1)
    assert gateway.leases == 1
    only.models["small"].gate.set()
    assert (await call).text


async def test_only_replica_keeps_its_slow_request_though_it_answers_no_probe(rig, replicas):
    (only := replicas[0]).models["small"].gate.clear()
    gateway = await rig.serve([only], gateway={"stall_timeout_s": 1})
    call = asyncio.create_task(gateway.client.infer(text_request("small", "hi there")))
    await until(lambda: gateway.metric("headrace_replica_ejected"))
    only.models["small"].gate.set()
    assert (await call).text


async def test_late_first_token_is_hedged_and_the_loser_cancelled(rig, replicas, monkeypatch):
    monkeypatch.setattr(attempts, "_MIN_HEDGE_S", 0.1)
    gateway = await rig.serve(
        replicas[:2], gateway={"policy": "round-robin", "stall_timeout_s": 600}
    )
    for _ in range(2):
        (whole,) = await ask(gateway)
    replicas[0].models["small"].gate.clear()
    (answer,) = await ask(gateway)
    assert answer.text == whole.text
    await until(lambda: replicas[0].calls[-1].cancelled)
    assert await gateway.metric("headrace_retries_total", kind="hedge") >= 1
    assert gateway.leases == 0


async def test_request_that_kills_replicas_is_not_tried_on_all(rig, replicas):
    for replica in replicas:
        replica.models["small"].gate.clear()
    poison = ask(await rig.serve(replicas))
    for _ in range(2):
        await (await until(lambda: holder(replicas))).stop()
    (answer,) = await poison
    assert answer.error
    assert sorted(len(real_calls(replica)) for replica in replicas) == [0, 1, 1]


async def test_request_of_a_sequence_is_never_repeated(rig):
    replicas = [await rig.replica(Model("rnn")) for _ in range(2)]
    for replica in replicas:
        replica.models["rnn"].failure = Failure("INTERNAL")
    gateway = await rig.front(replicas)
    await gateway.client.refusal(tensor_request("rnn", sequence_id=5))
    assert sum(len(replica.calls) for replica in replicas) == 1


async def test_lease_is_released_even_if_closing_the_call_raises(rig, replicas, monkeypatch):
    gateway = await rig.serve(replicas)
    monkeypatch.setattr(TokenCall, "cancel", lambda *_: 1 / 0)
    assert (await gateway.client.refusal(text_request("small", "hi")))[0] == "INTERNAL"
    assert gateway.leases == 0


async def test_draining_replica_gets_no_new_work_and_finishes_its_streams(rig, replicas):
    for replica in replicas:
        replica.models["small"].pause_at = 5
    gateway = await rig.serve(replicas)
    running = ask(gateway)
    leaving = await until(lambda: holder(replicas))
    removal = asyncio.create_task(gateway.fleet.remove(leaving.address.grpc))
    await asyncio.sleep(0)
    await gateway.client.stream(*(text_request("small", "hi there") for _ in range(9)))
    leaving.models["small"].pause.set()
    (answer,) = await running
    await removal
    assert (answer.error, len(leaving.calls), len(gateway.fleet.replicas)) == ("", 1, 2)


async def test_half_an_answer_is_never_followed_by_another_kind_of_servers_whole(rig, replicas):
    server = await rig.vendor()
    pools = {"own": {"triton": [replicas[0].option]}, "near": server.pool | {"outside": False}}
    models = {"small": {"source": SMALL, "pools": pools}}
    gateway = await rig.configured(models=models, gateway={"policy": "round-robin"})
    broken = ask(gateway)
    await break_in_mid_stream(replicas[:1])
    (answer,) = await broken
    assert (answer.parameters["error_code"], len(answer.pieces)) == ("UNAVAILABLE", 5)
    assert not server.requests


async def test_answer_that_the_client_has_not_seen_is_begun_again(rig, replicas):
    """A stop string makes the engine stream, and a penalty rules out a resume."""
    gateway = await rig.serve(replicas)
    request = text_request("small", "one two", stop_words="never", presence_penalty=1.0)
    whole = await gateway.client.infer(request)
    broken = asyncio.create_task(gateway.client.infer(request))
    await break_in_mid_stream(replicas)
    assert (await broken).outputs == whole.outputs


async def test_hedge_and_original_that_answer_together_leave_one_winner(rig, replicas, monkeypatch):
    monkeypatch.setattr(attempts, "_MIN_HEDGE_S", 0.05)
    gateway = await rig.serve(replicas[:2], gateway={"policy": "round-robin"})
    for _ in range(2):
        (whole,) = await ask(gateway)
    replicas[1].models["small"].gate = gate = replicas[0].models["small"].gate
    for _ in range(6):
        gate.clear()
        asking = ask(gateway)
        await until(lambda: all(each.open_calls for each in replicas[:2]))
        gate.set()
        assert (await asking)[0].text == whole.text
        await until(lambda: not any(each.open_calls for each in replicas))
    assert not any(each.load.health.is_failing for each in gateway.fleet.hosts("small"))


async def test_triton_is_never_sent_the_header_that_can_crash_it(rig, replicas):
    gateway = await rig.serve(replicas[:1])
    header = [("triton_grpc_error", "true")]
    await gateway.client.stream(
        text_request("small", "hi"), token_request("small", [1], 1), metadata=header
    )
    assert ["triton_grpc_error" in call.headers for call in replicas[0].calls] == [False, False]
