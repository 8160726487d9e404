"""Whether a folder's ONNX file holds the weights of its safetensors.

A fine-tune that is saved over a model leaves the older ONNX file there. Dates cannot show that,
since a copy or a download sets them anew, so the numbers themselves are compared.
"""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

# What a checkpoint may hold, and a graph of its encoder does without.
_UNUSED = re.compile(r"(^|\.)(pooler|inv_freq)\b|^(cls|decoder|lm_head|vocab_[a-z_]+)\.")
_FLOATS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_LENGTH_BYTES = 8


def lacks_weights(graph: Path, weights: Sequence[Path]) -> bool:
    """It is also true of a graph that has fused or rounded them, where nothing can be shown."""
    try:
        tensors = onnx.load(graph, load_external_data=False).graph.initializer
        held = {_signature(onnx.numpy_helper.to_array(each, str(graph.parent))) for each in tensors}
        return any(_signature(each) not in held for path in weights for each in _used_in(path))
    except (DecodeError, OSError, ValueError, onnx.checker.ValidationError):
        return False  # a damaged graph is reported as it loads, and damaged weights are no rival


def _signature(values: NDArray[Any]) -> tuple[int, int]:
    """The same in any order, since an export transposes matrices."""
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    return values.size, int(bits.sum(dtype=np.uint64))


def _used_in(path: Path) -> Iterator[NDArray[Any]]:
    """The library for these files cannot give numpy a bfloat16."""
    data = np.memmap(path, np.uint8, "r")
    start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
    for name, tensor in json.loads(data[_LENGTH_BYTES:start].tobytes()).items():
        if tensor.get("dtype") in _FLOATS and not _UNUSED.search(name):
            first, end = tensor["data_offsets"]
            values = data[start + first : start + end].view(_FLOATS[tensor["dtype"]])
            if tensor["dtype"] == "BF16":  # the top half of a float32
                values = (values.astype("<u4") << 16).view("<f4")
            yield values
