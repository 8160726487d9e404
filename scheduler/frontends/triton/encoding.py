"""Requests to encoders in Triton's protocol: their operations, and the tensors of their answers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from headrace.core.contracts import encoders, rerankers
from headrace.core.contracts.model_config import ModelConfig, declare
from headrace.core.contracts.tensors import Specs, Tensor
from headrace.core.contracts.text import TEXT_INPUT
from headrace.core.names import CLASSIFIER
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.catalog import Catalog
from headrace.scheduler.pipeline.operation import Operation
from headrace.scheduler.pipeline.operations.encoding import EncodeOperation
from headrace.scheduler.pipeline.operations.reranking import RerankOperation, Scored

Write = Callable[[Any], list[Tensor]]
"""Takes an operation's one piece."""

_TEXTS = (TEXT_INPUT.name, rerankers.DOCUMENTS.name)


def outputs_of(catalog: Catalog, name: str) -> Specs:
    if name in catalog.rerankers:
        return rerankers.OUTPUTS
    return encoders.CLASSIFIER_OUTPUTS if name == CLASSIFIER else encoders.EMBEDDER_OUTPUTS


def config_of(catalog: Catalog, name: str) -> ModelConfig:
    """For an encoder on an OpenAI-compatible server, which has no tensors of its own."""
    if name in catalog.rerankers:
        return declare(name, rerankers.INPUTS.values(), [rerankers.INDEX, rerankers.SCORE])
    inputs, size = encoders.EMBEDDER_INPUTS.values(), encoders.MAX_BATCH_SIZE
    return declare(name, inputs, [encoders.EMBEDDING], max_batch_size=size)


def read(
    catalog: Catalog, caller: Caller, name: str, inputs: list[Tensor]
) -> tuple[Operation[Any], Write]:
    """What came with no batch dimension leaves with none."""
    read_kind = _reranking if name in catalog.rerankers else _encoding
    operation, write = read_kind(caller, name, inputs, truncates=name in catalog.truncating)
    if any(len(each.shape) > 1 for each in inputs if each.name in _TEXTS):
        return operation, write
    return operation, lambda piece: [replace(each, shape=each.shape[1:]) for each in write(piece)]


def _reranking(
    caller: Caller, name: str, inputs: list[Tensor], *, truncates: bool
) -> tuple[Operation[Any], Write]:
    request = rerankers.read_request(inputs)

    def write(scored: Scored) -> list[Tensor]:
        return rerankers.write_ranking(request, scored.scores, scored.tokens)

    return RerankOperation(caller, name, request, truncates=truncates), write


def _encoding(
    caller: Caller, name: str, inputs: list[Tensor], *, truncates: bool
) -> tuple[Operation[Any], Write]:
    if name == CLASSIFIER:
        operation = EncodeOperation(caller, name, encoders.read_texts(inputs))
    else:
        texts, options = encoders.read_embedding(inputs)
        operation = EncodeOperation(caller, name, texts, options, truncates=truncates)
    return operation, lambda outputs: list(outputs.values())
