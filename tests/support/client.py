"""A gRPC client on Triton's generated stub, for tests that need every message."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

import aiohttp
import grpc
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2_grpc

from headrace.core.contracts import text, tokens
from headrace.core.contracts.tensors import Tensor
from headrace.core.requests import TokenRequest
from headrace.scheduler.upstreams.triton import wire

_ids = itertools.count(1)


def text_request(model, prompt, **inputs):
    def encoded(value):
        return value.encode() if isinstance(value, str) else value

    tensors = [
        text.INPUTS[name].of(*map(encoded, value if isinstance(value, list) else [value]))
        for name, value in {"text_input": prompt, **inputs}.items()
    ]
    return tensor_request(model, *tensors)


def tensor_request(model, *tensors, **parameters):
    request = wire.new_request(model, tensors or [Tensor("x", "FP32", (1, 2), [1.0, 2.0])])
    request.id = str(next(_ids))
    for name, value in parameters.items():
        kind = {bool: "bool", int: "int64", str: "string"}[type(value)]
        setattr(request.parameters[name], f"{kind}_param", value)
    return request


def token_request(model, prompt, max_tokens, *, stream=False, **parameters):
    asked = TokenRequest(prompt, max_tokens, stream=stream)
    return tensor_request(model, *tokens.write_request(asked), **parameters)


def as_json(request):
    """The same request, as the body of an /infer."""
    inputs = [
        {"name": each.name, "datatype": each.datatype, "shape": each.shape}
        | {"data": [value.decode() if isinstance(value, bytes) else value for value in each.values]}
        for each in wire.read_inputs(request)
    ]
    parameters = {name: each.ListFields()[0][1] for name, each in request.parameters.items()}
    return {"id": request.id, "inputs": inputs, "parameters": parameters}


def bearer(key):
    return [("authorization", f"Bearer {key}")]


@dataclass
class Answer:
    pieces: list = field(default_factory=list)
    outputs: dict = field(default_factory=dict)
    parameters: dict = field(default_factory=dict)
    error: str = ""

    @property
    def text(self):
        return "".join(self.pieces)

    def add(self, response):
        for name, value in response.parameters.items():
            self.parameters[name] = getattr(value, value.WhichOneof("parameter_choice"))
        for name, tensor in wire.read_outputs(response).items():
            self.outputs[name] = tensor.values[0] if len(tensor.values) == 1 else tensor.values
            if name == "text_output":
                self.pieces.append(tensor.values[0].decode())
        return self


class Client:
    def __init__(self, address):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self.channel = grpc.aio.insecure_channel(address, options)
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)

    async def infer(self, request, **options):
        return Answer().add(await self.stub.ModelInfer(request, **options))

    async def refusal(self, request, **options):
        """The code and message with which a unary request fails."""
        try:
            await self.infer(request, **options)
        except grpc.aio.AioRpcError as error:
            return error.code().name, error.details()
        raise AssertionError("the request succeeded")

    async def stream(self, *requests, **options):
        """Send all on one stream, and give their answers in the same order."""
        answers = defaultdict(Answer)
        async for message in self.stub.ModelStreamInfer(iter(requests), **options):
            answer = answers[message.infer_response.id].add(message.infer_response)
            answer.error += message.error_message
        return [answers[request.id] for request in requests]


async def fetch(address, path, **headers):
    url = f"http://{address}{path}"
    async with aiohttp.ClientSession() as session, session.get(url, headers=headers) as reply:
        is_json = reply.content_type == "application/json"
        return reply.status, await (reply.json() if is_json else reply.text())


async def metric(address, name, **labels):
    """The sum of the samples that have these labels."""
    _, page = await fetch(address, "/metrics")
    return sum(
        sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )
