"""Reading an adapter's weights, with all that its settings say worked into them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.core.adapters.updates import BIAS, DOWN, MAGNITUDE, UP, UP_BIAS, Update, read_updates
from headrace.core.checkpoint import Architecture
from headrace.core.errors import SetupError
from headrace.core.names import ADAPTER_WEIGHTS
from headrace.core.tensors import expected_shapes
from headrace.runtime.engine.fp8 import FP8
from headrace.runtime.engine.weights import Weights

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True, slots=True)
class Change:
    """A projection's result becomes `result * gains + offsets + rows @ down.T @ up`."""

    down: Tensor
    """[rank, inputs]"""
    up: Tensor
    """[rank, outputs]"""
    affine: Tensor
    """[2, outputs]: the gains and the offsets, which only DoRA and biases need."""
    is_affine: bool


class AdapterFile:
    def __init__(self, name: str, folder: Path, base: Architecture) -> None:
        self._name = name
        self._shapes = expected_shapes(base)
        try:
            file: Any = safe_open(folder / ADAPTER_WEIGHTS, framework="pt")
            self._file, keys = file, file.keys()
            held = {key: file.get_slice(key).get_shape() for key in keys}
            self.updates = read_updates(folder, held, base)
        except (OSError, SafetensorError, SetupError) as error:
            raise SetupError(f"the adapter {name}: {error}") from None

    def factors(self, module: str) -> tuple[Tensor, Tensor]:
        """`down` and `up` on the CPU, with the scale in `up`. Their rank may be 0."""
        update = self.updates.get(module, Update())
        if not update.rank:
            outputs, inputs = self._shapes[f"{module}.weight"]
            return torch.zeros((0, inputs)), torch.zeros((0, outputs))
        return self._read(update, DOWN), self._read(update, UP).t() * update.scale

    def change(self, module: str, base: Weights) -> Change:
        update, device = self.updates.get(module, Update()), base.device
        down, up = (each.to(device) for each in self.factors(module))
        affine = torch.zeros((2, up.shape[1]), device=device)
        gains, offsets = affine[0].fill_(1), affine[1]
        given = {
            role: self._read(update, role).to(device) for role in update.tensors.keys() - {DOWN, UP}
        }
        if MAGNITUDE in given:
            lengths = (_unquantized(module, base) + up.t() @ down).norm(dim=1)
            gains.copy_(torch.where(lengths > 0, given[MAGNITUDE] / lengths, 0))
        if UP_BIAS in given:
            offsets += given[UP_BIAS] * update.scale
        if given and (bias := base.optional(f"{module}.bias")) is not None:
            offsets += given.get(BIAS, bias) - gains * bias  # the gains are not for the bias
        return Change(down, up * gains, affine, is_affine=bool(given))

    def _read(self, update: Update, role: str) -> Tensor:
        tensor: Tensor = self._file.get_tensor(name := update.tensors[role])
        if tensor.dtype not in _DTYPES or not tensor.isfinite().all():
            raise SetupError(
                f"the adapter {self._name}: {name} must hold finite numbers of 16 bits or more"
            )
        return tensor.float()


def _unquantized(module: str, base: Weights) -> Tensor:
    if (stored := base.stored(f"{module}.weight")).dtype != FP8:
        return stored.float()
    weight = base.matrix(module)
    assert not isinstance(weight, Tensor)
    return weight.values.float() * weight.scales[:, None]
