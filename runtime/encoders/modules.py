"""What follows an encoder's transformer: pooling, and sentence-transformers' other modules."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import safetensors

from headrace.core.checkpoint import read_settings
from headrace.core.errors import SetupError
from headrace.runtime.encoders.description import Description, Pooling
from headrace.runtime.encoders.graph import Graph, Vectors
from headrace.runtime.encoders.tokenizing import Row

Layer = Callable[[Vectors], Vectors]

_ERF = np.vectorize(math.erf, otypes=[np.float32])
_ACTIVATIONS: dict[str, Layer] = {
    "GELU": lambda x: x * (1 + _ERF(x / math.sqrt(2))) / 2,
    "Identity": lambda x: x,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "SiLU": lambda x: x * np.exp(-np.logaddexp(0, -x)),
    "Tanh": np.tanh,
}
_POOLED = "sentence_embedding"
_LAYER_NORM_EPSILON = 1e-5
_SHORTEST = 1e-12


class Modules:
    """All of a model's, from rows of tokens to a vector for each."""

    def __init__(self, model: Description, file: str, poolings: Sequence[Pooling]) -> None:
        self._model = model
        self._poolings = poolings
        self._layers = [_layer(each.kind, model.folder / each.path) for each in model.layers]
        self._graph = Graph(model, file)
        try:
            self.width: int = self.run([Row([0] * 3, [0] * 3)]).shape[1]
        except ValueError:
            raise SetupError(f"the sizes of the modules of {model.source} do not fit") from None

    def run(self, rows: Sequence[Row]) -> Vectors:
        found = {index: self._pooled(rows[index], each) for index, each in self._graph.run(rows)}
        vectors = np.array([found[index] for index in range(len(rows))], np.float32)
        for layer in self._layers:
            vectors = layer(vectors)
        return vectors

    def _pooled(self, row: Row, states: Vectors) -> Vectors:
        if self._model.gives_logits:
            return states
        skipped = 0 if self._model.pools_prompt else min(row.prompt_tokens, len(states) - 1)
        return np.concatenate([_pool(each, states[skipped:], skipped) for each in self._poolings])


def unit(vectors: Vectors) -> Vectors:
    lengths: Vectors = np.linalg.norm(vectors, axis=1, keepdims=True)
    scaled: Vectors = vectors / np.maximum(lengths, _SHORTEST)
    return scaled


def activation(torch_class: str, where: object) -> Layer:
    name = torch_class.rpartition(".")[2]
    if not torch_class.startswith("torch.") or name not in _ACTIVATIONS:
        raise SetupError(
            f"{where}: the activation {torch_class} is not supported; torch's "
            f"{', '.join(_ACTIVATIONS)} are"
        )
    return _ACTIVATIONS[name]


def _pool(pooling: Pooling, states: Vectors, skipped: int) -> Vectors:
    match pooling:
        case "cls":
            pooled = states[0]
        case "lasttoken":
            pooled = states[-1]
        case "max":
            pooled = states.max(axis=0)
        case "mean":
            pooled = states.mean(axis=0)
        case "mean_sqrt_len_tokens":
            pooled = states.sum(axis=0) / math.sqrt(len(states))
        case "weightedmean":
            pooled = np.average(states, axis=0, weights=skipped + 1 + np.arange(len(states)))
    return np.asarray(pooled, np.float32)


def _layer(kind: str, folder: Path) -> Layer:
    if kind == "Dense":
        return _dense(folder)
    if kind == "LayerNorm":
        return _layer_norm(folder)
    return unit if kind == "Normalize" else _ACTIVATIONS["Identity"]  # Dropout only trains


def _dense(folder: Path) -> Layer:
    settings = read_settings(path := folder / "config.json")
    if not settings:
        raise SetupError(f"{path} is missing, and modules.json names its folder")
    for key in ("module_input_name", "module_output_name"):
        if settings.get(key) not in (None, _POOLED, "scores"):
            raise SetupError(f"{path}: {key} is {settings[key]!r}, which is not supported")
    activate = activation(settings.get("activation_function", "torch.nn.Tanh"), path)
    weight = _tensor(folder, "linear.weight").T
    bias = _tensor(folder, "linear.bias") if settings.get("bias", True) else np.float32(0)
    return lambda vectors: activate(vectors @ weight + bias)


def _layer_norm(folder: Path) -> Layer:
    weight, bias = _tensor(folder, "norm.weight"), _tensor(folder, "norm.bias")

    def normed(vectors: Vectors) -> Vectors:
        centred: Vectors = vectors - vectors.mean(axis=1, keepdims=True)
        spread: Vectors = np.sqrt(centred.var(axis=1, keepdims=True) + _LAYER_NORM_EPSILON)
        return centred / spread * weight + bias

    return normed


def _tensor(folder: Path, name: str) -> Vectors:
    path = folder / "model.safetensors"
    try:
        tensor = dict(safetensors.deserialize(path.read_bytes()))[name]  # type: ignore[no-untyped-call]
        if tensor["dtype"] == "BF16":  # numpy has no such type: it is the top half of a float32
            values = (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
        else:
            values = np.frombuffer(tensor["data"], {"F16": "<f2", "F32": "<f4"}[tensor["dtype"]])
    except (OSError, KeyError, safetensors.SafetensorError):
        raise SetupError(
            f"cannot read {name} from {path}; save the model again with sentence-transformers"
        ) from None
    shaped: Vectors = values.astype(np.float32).reshape(tensor["shape"])
    return shaped
