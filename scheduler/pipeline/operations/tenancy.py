"""Keeping tenants apart in what a client can name.

A replica knows nothing of tenants. To it, two requests with the id "1" are one, and so are two
sequences or two adapters with one number. So each such name is changed to one that only its tenant
has, and is changed back in the response.
"""

import copy
import hashlib
from typing import Any

from tritonclient.grpc import model_config_pb2, service_pb2

from headrace.core.contracts import tokens
from headrace.core.errors import Code, InvalidRequest, RequestError
from headrace.core.names import LLM_NAMES_PARAMETER
from headrace.scheduler.fleet.replica import HostedModel
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.upstreams.triton import fields, wire
from headrace.scheduler.upstreams.triton.wire import Message

# Under these a server keeps a request, or finds a cached prompt.
_OPENAI_NAMES = ("cache_salt", "prompt_cache_key", "request_id", "rid")
_NARROW_TYPES = (model_config_pb2.TYPE_INT32, model_config_pb2.TYPE_UINT32)
_ADAPTER = "lora_task_id"


def sequence_id(request: Message) -> str | int | None:
    """None for a request outside any sequence, which Triton also spells as 0 or ""."""
    if "sequence_id" not in request.parameters:
        return None
    given = request.parameters["sequence_id"]
    return given.string_param or given.int64_param or given.uint64_param or None


def digest(*names: object) -> bytes:
    return hashlib.blake2b(repr(names).encode(), digest_size=16).digest()


def request_id(own_id: str, host: HostedModel, caller: Caller) -> str:
    """An id names a request to a replica only where another request can stop it."""
    return f"{caller.tenant}/{own_id}" if own_id and caller.tenant and host.takes_stop else own_id


def addressed(request: Message, raw: bytes, host: HostedModel, caller: Caller) -> bytes:
    """The request under this replica's name for the model, and with its tenant's own names.

    Protobuf joins two messages that are sent as one, and keeps a field's last value.
    """
    may_name = caller.salt or host.takes_stop or host.takes_adapters or request.parameters
    if host.name == request.model_name and not (caller.tenant and may_name):
        return raw
    changes = service_pb2.ModelInferRequest()
    if host.name != request.model_name:
        changes.model_name = host.name
    if (sent_id := request_id(request.id, host, caller)) != request.id:
        changes.id = sent_id
    if caller.tenant and (given := sequence_id(request)):
        _set_sequence(changes, given, host, caller)
    if caller.salt:
        _add_salt(changes, request, host, caller)
    if caller.has_neighbours and any(tensor.name == _ADAPTER for tensor in request.inputs):
        parts = fields.replaced(raw, _own_adapter(request, caller))
        return b"".join([*parts, changes.SerializeToString()])
    return raw + bytes(changes.SerializeToString())


def naming_adapter(request: Message, adapter: str) -> bytes:
    """What to put after a request of token ids. Keys allow names, so the name alone may choose."""
    if any(tensor.name == "adapter" for tensor in request.inputs):
        raise InvalidRequest("adapter is set by the gateway; give the adapter's name as the model")
    if not adapter:
        return b""
    return bytes(_added_input(request, "adapter", adapter).SerializeToString())


def openai_body(body: dict[str, Any], caller: Caller) -> dict[str, Any]:
    if not caller.has_neighbours:
        return body
    named = (name for name in _OPENAI_NAMES if body.get(name))
    return body | {name: digest(caller.tenant, body[name]).hex() for name in named}


def _set_sequence(changes: Message, given: str | int, host: HostedModel, caller: Caller) -> None:
    own, parameter = digest(caller.tenant, given), changes.parameters["sequence_id"]
    if isinstance(given, str):
        parameter.string_param = own.hex()
        return
    inputs = host.config.sequence_batching.control_input
    is_narrow = any(
        control.kind == control.CONTROL_SEQUENCE_CORRID and control.data_type in _NARROW_TYPES
        for each in inputs
        for control in each.control
    )
    parameter.int64_param = 1 + int.from_bytes(own) % ((1 << (31 if is_narrow else 63)) - 1)


def _add_salt(changes: Message, request: Message, host: HostedModel, caller: Caller) -> None:
    if LLM_NAMES_PARAMETER in host.config.parameters:
        message = f"{host.name} cannot keep tenants apart; name an intent"
        raise RequestError(Code.PERMISSION_DENIED, message)
    if not host.takes_salt:
        return
    if any(tensor.name == "cache_salt" for tensor in request.inputs):
        raise InvalidRequest("cache_salt is set by the gateway; leave it out")
    changes.MergeFrom(_added_input(request, "cache_salt", caller.salt))


def _added_input(request: Message, name: str, text: str) -> Message:
    """Its data is raw only if that of the request's own inputs is."""
    added = wire.new_request("", [tokens.INPUTS[name].of(text.encode())])
    if not request.raw_input_contents:
        del added.raw_input_contents[:]
        added.inputs[0].contents.bytes_contents.append(text.encode())
    return added


def _own_adapter(request: Message, caller: Caller) -> dict[tuple[int, int], bytes]:
    """TensorRT-LLM keeps the LoRA weights that a client sends under the number that it gives."""
    raw_contents, changed = request.raw_input_contents, {}

    def own(number: int) -> int:
        return int.from_bytes(digest(caller.tenant, number)[:8]) if number else 0

    for index, given in enumerate(request.inputs):
        if given.name != _ADAPTER:
            continue
        data = raw_contents[index] if index < len(raw_contents) else None
        if (len(data) != 8) if data is not None else len(given.contents.uint64_contents) != 1:
            raise InvalidRequest(f"{_ADAPTER} must hold one UINT64")
        tensor = copy.copy(given)
        if numbers := tensor.contents.uint64_contents:
            numbers[:] = [own(numbers[0])]
        changed[fields.TENSORS, index] = tensor.SerializeToString()
        if data:
            changed[fields.RAW_INPUTS, index] = own(int.from_bytes(data, "little")).to_bytes(
                8, "little"
            )
    return changed
