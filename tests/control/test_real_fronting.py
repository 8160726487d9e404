"""`headrace serve --triton` in front of a real Triton, with models that are not ours."""

import asyncio

import pytest

from headrace.control.local.server import run_triton
from headrace.core.contracts.tensors import Tensor
from support.client import Client, tensor_request
from support.python_models import repository_of
from support.served import serving


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with asyncio.Runner() as runner:
        triton = run_triton(repository_of("late_final"), {})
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
