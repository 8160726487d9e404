"""Requests that wait in a real gateway, whose one replica has room for one at a time."""

import asyncio

import grpc
import pytest

from support.client import text_request
from support.fake_triton import EchoLlm
from support.waiting import until


@pytest.fixture
async def replica(rig):
    replica = await rig.replica(EchoLlm("small"))
    replica.report("small", active=0, max_requests=0.9)
    replica.models["small"].gate.clear()
    return replica


async def ask(gateway, replica, prompt, **parameters):
    """Send a request, and wait until it has reached the replica or the queue."""

    async def arrived():
        return len(replica.calls) + await gateway.metric("headrace_waiting")

    async def one_more():
        return await arrived() > before

    request, before = text_request("small", prompt), await arrived()
    for name, value in parameters.items():
        request.parameters[name].string_param = value
    call = gateway.client.stub.ModelInfer(request)
    await until(one_more)
    return call


async def test_background_work_yields_and_a_cancelled_request_leaves_the_queue(
    rig, replica, small_codec
):
    gateway = await rig.serve([replica])
    calls = [
        await ask(gateway, replica, "first"),
        await ask(gateway, replica, "background", priority_class="background"),
        await ask(gateway, replica, "interactive"),
    ]
    (await ask(gateway, replica, "cancelled")).cancel()

    async def two_wait():
        return await gateway.metric("headrace_waiting") == 2

    await until(two_wait)
    replica.models["small"].gate.set()
    await asyncio.gather(*calls)
    order = [small_codec.tokenizer.decode(call.asked.prompt) for call in replica.calls]
    assert order == ["first", "interactive", "background"]
    assert [call.responses for call in replica.calls] == [1, 1, 1]
    assert gateway.leases == 0


async def test_full_queue_refuses_with_a_retry_hint(rig, replica):
    gateway = await rig.serve([replica], gateway={"max_waiting": 1})
    held = [await ask(gateway, replica, "hi") for _ in range(2)]
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await gateway.client.infer(text_request("small", "hi"))
    assert raised.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert int(raised.value.trailing_metadata()["grpc-retry-pushback-ms"]) >= 250
    (answer,) = await gateway.client.stream(text_request("small", "hi"))
    assert answer.parameters["retry_after_ms"] >= 250
    assert not any(call.done() for call in held)


async def test_waiting_requests_fail_when_the_last_replica_goes(rig, replica):
    gateway = await rig.serve([replica])
    calls = [await ask(gateway, replica, "hi") for _ in range(2)]
    await replica.stop()
    assert [(await call.code()).name for call in calls] == ["UNAVAILABLE"] * 2


async def test_requests_wait_for_a_replica_that_is_being_replaced(rig, replica):
    gateway = await rig.serve([replica])
    ((name, member),) = gateway.fleet.replicas.items()
    replica.models["small"].gate.set()
    with gateway.fleet.expecting(["small"]):
        await gateway.fleet.remove(name)
        call = await ask(gateway, replica, "hi")
        await gateway.fleet.add(member.spec)
    assert (await call.code()).name == "OK"
