"""`headrace serve --triton` in front of a real Triton, with models that are not ours."""

import asyncio

import pytest

from headrace.control.local.server import run_triton
from headrace.core.contracts.tensors import Tensor
from support.client import Answer, Client, tensor_request
from support.python_models import repository_of
from support.served import serving


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with asyncio.Runner() as runner:
        triton = run_triton(repository_of("late_final", "raising", "first_sender"), {})
        server = runner.run(triton.__aenter__())
        try:
            runner.run(server.ready())
            option = f"--triton={server.address.grpc},metrics={server.address.metrics}"
            with serving(tmp_path_factory.mktemp("fronting"), option) as served:
                yield served
        finally:
            runner.run(triton.__aexit__(None, None, None))


def number(model, x, **parameters):
    return tensor_request(model, Tensor("x", "INT32", (1, 1), [x]), **parameters)


async def test_triton_lives_through_errors_whose_final_flag_comes_late(served):
    client = Client(served.grpc)
    for _ in range(20):
        answers = await client.stream(*(number("late_final", x) for x in [-1, 1] * 25))
        assert [each.outputs.get("x") for each in answers] == [None, 1] * 25
        assert {each.error for each in answers[::2]} == {"x must not be negative"}
    assert "is down" not in served.log


async def test_model_that_raises_on_its_input_gives_the_cause_and_no_path(served):
    client = Client(served.grpc)
    for _ in range(5):
        refusal = await client.refusal(number("raising", -1))
        assert refusal == ("INVALID_ARGUMENT", "ValueError: x must not be negative")
    assert "ejected" not in served.log


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (Tensor("x", "FP32", (1, 1), [1]), "inference input 'x' data-type is 'FP32'"),
        (Tensor("y", "INT32", (1, 1), [1]), "unexpected inference input 'y'"),
        (Tensor("x", "INT32", (1, 2), [1, 1]), "unexpected shape for input 'x'"),
        (Tensor("x", "INT32", (2, 1), [1, 1]), "inference request batch-size must be <= 1"),
    ],
)
async def test_tritons_own_refusals_keep_their_code_on_a_stream(served, tensor, words):
    (answer,) = await Client(served.grpc).stream(tensor_request("late_final", tensor))
    assert (answer.parameters["error_code"], answer.error[: len(words)]) == (
        "INVALID_ARGUMENT",
        words,
    )


async def test_sequence_that_is_answered_through_its_first_request(served):
    """Two tenants use one sequence id, and the client waits for each total before it goes on."""
    calls = {tenant: Client(served.grpc).stub.ModelStreamInfer() for tenant in "ab"}
    totals = {"a": [], "b": []}
    for flags in ({"sequence_start": True}, {}, {"sequence_end": True}):
        for (tenant, call), x in zip(calls.items(), (1, 10), strict=True):
            await call.write(number("first_sender", x, sequence_id=5, tenant=tenant, **flags))
            totals[tenant].append(Answer().add((await call.read()).infer_response).outputs["x"])
    assert totals == {"a": [1, 2, 3], "b": [10, 20, 30]}
    for call in calls.values():
        await call.done_writing()
        assert (await call.code()).name == "OK"
