"""Declaring a contract in Triton's model configuration."""

from collections.abc import Iterable
from typing import Any

from tritonclient.grpc import model_config_pb2

from headrace.core.contracts.tensors import TensorSpec

ModelConfig = Any  # model_config_pb2.ModelConfig, which ships no types


def declare(
    name: str,
    inputs: Iterable[TensorSpec],
    outputs: Iterable[TensorSpec],
    *,
    max_batch_size: int = 1,
    streams: bool = False,
) -> ModelConfig:
    config = model_config_pb2.ModelConfig(name=name, max_batch_size=max_batch_size)
    for spec in inputs:
        config.input.add(**_fields(spec), optional=spec.optional)
    for spec in outputs:
        config.output.add(**_fields(spec))
    if streams:
        config.model_transaction_policy.decoupled = True
    return config


def wire_datatype(data_type: int) -> str:
    """A configuration's TYPE_STRING is BYTES in requests and metadata."""
    name: str = model_config_pb2.DataType.Name(data_type).removeprefix("TYPE_")
    return "BYTES" if name == "STRING" else name


def _fields(spec: TensorSpec) -> dict[str, Any]:
    data_type = "TYPE_STRING" if spec.datatype == "BYTES" else f"TYPE_{spec.datatype}"
    return {"name": spec.name, "data_type": data_type, "dims": spec.dims}
