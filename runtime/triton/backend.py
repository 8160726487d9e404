"""Between our own types and those of Triton's Python backend. It imports only inside Triton."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from headrace.core.config.models import Checkpoint
from headrace.core.contracts.tensors import Tensor
from headrace.core.errors import Code, RequestError, SetupError
from headrace.runtime.settings import Settings, WithAdapters, from_parameters

Arguments = dict[str, str]
Arrays = dict[str, NDArray[Any]]
Request = Any
Response = Any
Located = TypeVar("Located", bound=Checkpoint)

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

_DTYPES = {
    "BOOL": np.dtype(np.bool_),
    "BYTES": np.dtype(object),
    "FP16": np.dtype(np.float16),
    "FP32": np.dtype(np.float32),
    "INT32": np.dtype(np.int32),
    "UINT64": np.dtype(np.uint64),
}
_DATATYPES = {dtype: datatype for datatype, dtype in _DTYPES.items()}
# By name, because the backend adds TritonError to its module only after importing the model.
_ERROR_CODES = {
    Code.CANCELLED: "CANCELLED",
    Code.INVALID_ARGUMENT: "INVALID_ARG",
    Code.RESOURCE_EXHAUSTED: "UNAVAILABLE",
    Code.UNAVAILABLE: "UNAVAILABLE",
}


def read_settings(kind: type[Settings], arguments: Arguments) -> Settings:
    _check_tensors_survive()
    parameters = json.loads(arguments["model_config"])["parameters"]
    return from_parameters(kind, {key: each["string_value"] for key, each in parameters.items()})


def own_path(name: str, arguments: Arguments) -> Path:
    return Path(arguments["model_repository"], arguments["model_version"], name).resolve()


def locate(checkpoint: Located, arguments: Arguments) -> Located:
    """A built repository holds its weights, and names them from the model's own folder."""
    if not checkpoint.source.startswith("."):
        return checkpoint
    return checkpoint.model_copy(update={"source": str(own_path(checkpoint.source, arguments))})


def adapter_folders(settings: WithAdapters, arguments: Arguments) -> dict[str, Path]:
    return {name: locate(each, arguments).open() for name, each in settings.adapters.items()}


def from_triton(tensors: Iterable[Any]) -> list[Tensor]:
    return from_arrays(arrays_of(tensors))


def arrays_of(tensors: Iterable[Any]) -> Arrays:
    return {tensor.name(): tensor.as_numpy() for tensor in tensors}


def from_arrays(arrays: Arrays) -> list[Tensor]:
    return [
        Tensor(name, _datatype(array), array.shape, array.ravel().tolist())
        for name, array in arrays.items()
    ]


def to_triton(tensors: Iterable[Tensor]) -> list[Any]:
    return [
        pb_utils.Tensor(
            each.name, np.array(each.values, _DTYPES[each.datatype]).reshape(each.shape)
        )
        for each in tensors
    ]


def response(tensors: Iterable[Tensor]) -> Response:
    return pb_utils.InferenceResponse(output_tensors=to_triton(tensors))


def error_response(error: RequestError) -> Response:
    """On a stream Triton passes on only the words, so they begin with the code."""
    code = getattr(pb_utils.TritonError, _ERROR_CODES.get(error.code, "INTERNAL"))
    return pb_utils.InferenceResponse(
        error=pb_utils.TritonError(f"{error.code.name}: {error}", code)
    )


def _datatype(array: NDArray[Any]) -> str:
    return _DATATYPES.get(array.dtype) or array.dtype.name  # numpy takes microseconds to name one


def _check_tensors_survive() -> None:
    """Older Triton servers turn [1, 2, 3] into [1, 1, 1] under numpy 2, without a word."""
    sent = [1, 2, 3]
    (received,) = from_triton(to_triton([Tensor("probe", "INT32", (3,), sent)]))
    if received.values != sent:
        raise SetupError(f"this Triton corrupts tensors under numpy {np.__version__}; use numpy<2")
