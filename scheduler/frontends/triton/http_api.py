"""Triton's HTTP routes for metadata and for `generate`, translated to its gRPC messages."""

import struct
from typing import Any

from aiohttp import web
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2

from headrace.core.contracts.model_config import wire_datatype
from headrace.core.contracts.tensors import Tensor
from headrace.core.errors import InvalidRequest, RequestError, quote, suggest
from headrace.scheduler.frontends.events import json_event, send_events
from headrace.scheduler.frontends.exchange import Handler, Json, read_json, read_labels
from headrace.scheduler.frontends.service import Service
from headrace.scheduler.frontends.triton.descriptions import Descriptions
from headrace.scheduler.frontends.triton.inference import Inference
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.wire import Message

_PARAMETERS = ("tenant", "priority_class")


class TritonApi:
    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self) -> dict[str, Handler]:
        routes: dict[str, Handler] = {"GET /v2": self._server}
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes[f"GET {model}"] = self._metadata
            routes[f"GET {model}/ready"] = self._ready
            routes[f"GET {model}/config"] = self._config
            routes[f"POST {model}/generate"] = self._generate
            routes[f"POST {model}/generate_stream"] = self._generate_stream
        return routes

    async def _server(self, _: web.Request, caller: Caller) -> web.Response:
        return _as_json(await Descriptions(self._service, caller.grant).server_metadata(None))

    async def _metadata(self, request: web.Request, caller: Caller) -> web.Response:
        return _as_json(
            await Descriptions(self._service, caller.grant).model_metadata(_named(request))
        )

    async def _config(self, request: web.Request, caller: Caller) -> web.Response:
        return _as_json(
            (await Descriptions(self._service, caller.grant).model_config(_named(request))).config
        )

    async def _ready(self, request: web.Request, caller: Caller) -> web.Response:
        answer = await Descriptions(self._service, caller.grant).model_ready(_named(request))
        return web.Response(status=200 if answer.ready else 400)

    async def _generate(self, request: web.Request, caller: Caller) -> web.Response:
        inference = await self._inference(request, caller, unary=True)
        name = request.match_info["name"]
        pieces, _ = await self._service.pipeline.whole(name, caller, inference.read)
        return web.json_response(_answer(wire.parse_response(inference.write(pieces)[0])))

    async def _generate_stream(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        streamed = _Streamed(await self._inference(request, caller, unary=False))
        return await send_events(
            self._service, request, caller, request.match_info["name"], streamed
        )

    async def _inference(self, request: web.Request, caller: Caller, *, unary: bool) -> Inference:
        pipeline = self._service.pipeline
        try:
            read_labels(request, caller)
            asked = await self._read(request, caller)
        except RequestError as error:
            pipeline.refuse(request.match_info["name"], caller, error)
            raise
        return Inference(pipeline, caller, asked, asked.SerializeToString(), unary=unary)

    async def _read(self, request: web.Request, caller: Caller) -> Message:
        """As in Triton, inputs may stand at the top or under `parameters`."""
        body, named = await read_json(request), _named(request)
        config = Descriptions(self._service, caller.grant).config_of(named)
        nested, request_id = body.pop("parameters", None) or {}, body.pop("id", "")
        if not isinstance(nested, dict) or not isinstance(request_id, str):
            raise InvalidRequest("parameters must be an object, and id a string")
        given = {key: value for key, value in (body | nested).items() if value is not None}
        labels = {key: str(given.pop(key)) for key in _PARAMETERS if key in given}
        try:
            asked = wire.new_request(named.name, [_tensor(config, *each) for each in given.items()])
            asked.id, asked.model_version = request_id, named.version
            for key, value in labels.items():
                asked.parameters[key].string_param = value
        except UnicodeError:
            raise InvalidRequest("the request is not valid Unicode") from None
        return asked


class _Streamed:
    def __init__(self, inference: Inference) -> None:
        self.read = inference.read
        self._inference = inference

    def events(self, pieces: list[Any]) -> list[bytes]:
        responses = map(wire.parse_streamed, self._inference.write(pieces))
        return [json_event(_answer(each)) for each in responses if each.outputs]


def _named(request: web.Request) -> Message:
    return service_pb2.ModelConfigRequest(**request.match_info)


def _tensor(config: Message, name: str, value: Any) -> Tensor:
    inputs = {each.name: each for each in config.input}
    if name not in inputs:
        raise InvalidRequest(f"unknown input {quote(name)}; {suggest(name, inputs)}")
    datatype, values = (
        wire_datatype(inputs[name].data_type),
        value if isinstance(value, list) else [value],
    )
    rank = len(inputs[name].dims) + bool(config.max_batch_size)
    wanted = {"BYTES": (str,), "BOOL": (bool,)}.get(
        datatype, (int, float) if "FP" in datatype else (int,)
    )
    if all(type(each) in wanted for each in values):
        encoded = [each.encode() if isinstance(each, str) else each for each in values]
        tensor = Tensor(name, datatype, (*[1] * (rank - 1), len(values)), encoded)
        try:
            wire.new_request("", [tensor])
        except (struct.error, OverflowError, KeyError):
            pass
        else:
            return tensor
    raise InvalidRequest(f"{name} must hold {datatype} values")


def _answer(response: Message) -> Json:
    answer: Json = {"model_name": response.model_name, "model_version": response.model_version}
    answer |= {"id": response.id} if response.id else {}
    answer |= {
        key: text for key in ("intent", "routed_model") if (text := wire.string(response, key))
    }
    for name, tensor in wire.read_outputs(response).items():
        values = [
            each.decode(errors="replace") if isinstance(each, bytes) else each
            for each in tensor.values
        ]
        answer[name] = values[0] if len(values) == 1 else values
    return answer


def _as_json(message: Message) -> web.Response:
    return web.json_response(
        _with_numbers(MessageToDict(message, preserving_proto_field_name=True))
    )


def _with_numbers(value: Any, key: str = "") -> Any:
    """Protobuf writes a 64-bit number as a string, and Triton's clients expect a number."""
    if isinstance(value, dict):
        return {name: _with_numbers(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [int(each) if key in ("shape", "dims") else _with_numbers(each) for each in value]
    return value
