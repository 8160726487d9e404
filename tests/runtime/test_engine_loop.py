"""What real Triton sends when an engine has made more than could be sent meanwhile."""

import asyncio
import time

import pytest
from google.protobuf import text_format

from headrace.builders.repository.model_configs import _llm
from headrace.core.config.models import Llm
from headrace.core.contracts import tokens
from headrace.core.requests import TokenRequest
from headrace.runtime.settings import LlmSettings
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.client import TritonClient
from support.real_triton import real_triton

# It repeats the prompt: one token, then all the rest in one step, and it ends in the next.
MODEL = """
from headrace.core.errors import Code, RequestError
from headrace.runtime.engine.interface import EngineStats, Progress
from headrace.runtime.engine.sequence import Sequence
from headrace.runtime.triton.engine_loop import EngineModel

class Engine:
    steps = {}
    busy = property(lambda self: bool(self.steps))

    def add(self, request):
        sequence = Sequence(request)
        first, *rest = (Progress(sequence, [token], False) for token in request.prompt)
        if request.prompt[-1] == 13:
            failure = Progress(sequence, [], True, RequestError(Code.INTERNAL, "unlucky"))
            self.steps[sequence] = [[first], [*rest, failure]]
        else:
            self.steps[sequence] = [[first], rest, [Progress(sequence, [], True)]]
        return sequence

    def step(self):
        made = [each for steps in self.steps.values() for each in steps.pop(0)]
        self.steps = {sequence: steps for sequence, steps in self.steps.items() if steps}
        return made

    def stats(self):
        return EngineStats(0, 0, 0, 8, 8, 8, 0, 16)

class TritonPythonModel(EngineModel):
    def initialize(self, arguments):
        self.serve(Engine(), 4096, arguments)
"""

pytestmark = pytest.mark.xdist_group("engine_loop")


@pytest.fixture(scope="module")
def triton():
    config = text_format.MessageToString(_llm("llm", Llm(source="a/b"), {}, LlmSettings))
    with real_triton({"llm/config.pbtxt": config, "llm/1/model.py": MODEL}) as running:
        yield running


async def pieces(client, prompt):
    inputs = tokens.write_request(TokenRequest(prompt, 1000, stream=True))
    message = wire.new_request("llm", [*inputs, tokens.INPUTS["return_error"].of(True)])
    responses = client.responses(message.SerializeToString(), time.monotonic() + 60)
    outputs = [wire.read_outputs(each) async for each in responses]
    found = [
        each["error"].values if "error" in each else tokens.read_tokens(each) for each in outputs
    ]
    return [list(each) for each in found if each]


async def test_each_stream_gets_its_first_token_alone_and_the_backlog_in_one_response(triton):
    client = TritonClient.to_gateway(triton.grpc)
    prompts = [list(range(100 + index, 110 + 2 * index)) for index in range(300)]
    answers = await asyncio.gather(*(pieces(client, each) for each in prompts))
    await client.close()
    assert answers == [[each[:1], each[1:]] for each in prompts]


async def test_tokens_that_wait_for_their_turn_go_before_a_failure(triton):
    client = TritonClient.to_gateway(triton.grpc)
    assert await pieces(client, [11, 12, 13]) == [[11], [12, 13], [b"INTERNAL: unlucky"]]
    await client.close()
