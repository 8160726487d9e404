"""Reading a checkpoint's safetensors files."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.core.checkpoint import read_settings
from headrace.core.errors import SetupError
from headrace.runtime.engine.fp8 import (
    FP8,
    Fp8Weight,
    make_emulated_linear,
    make_scaled_linear,
    quantize,
)
from headrace.runtime.engine.linear import Linear, make_linear

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, FP8)


class Weights:
    """Hands out tensors by name, one at a time, so that loading needs little spare memory."""

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        dtype: torch.dtype,
        *,
        quantizes: bool = False,
        scaled: bool = False,
    ) -> None:
        """It `quantizes` the layers' weights that are not FP8 yet. `scaled` is for FP8 cores."""
        self._quantizes = quantizes
        self._make_fp8 = make_scaled_linear if scaled else make_emulated_linear
        self.device = device
        self.dtype = dtype
        self._folder = folder
        index = read_settings(folder / "model.safetensors.index.json").get("weight_map", {})
        self._files: dict[str, Any] = {}
        for name in sorted(set(index.values())) or ["model.safetensors"]:
            try:
                file: Any = safe_open(folder / name, framework="pt")
            except (OSError, SafetensorError) as error:
                raise SetupError(f"cannot read {folder / name}: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def stored(self, name: str) -> Tensor:
        """A tensor on the device, in the checkpoint's own precision."""
        if name not in self._files:
            raise SetupError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.dtype not in _DTYPES:
            raise SetupError(f"{name} is {tensor.dtype}; it must be FP8, or have 16 or 32 bits")
        return tensor.to(self.device)

    def optional(self, name: str) -> Tensor | None:
        return self.stored(name) if name in self._files else None

    def vector(self, name: str) -> Tensor:
        return self.stored(name).to(self.dtype)

    def matrix(self, module: str) -> Tensor | Fp8Weight:
        values = self.stored(f"{module}.weight")
        if values.dtype != FP8:
            return quantize(values) if self._quantizes and ".layers." in module else values
        scales = self.stored(f"{module}.weight_scale").float().flatten().expand(len(values))
        input_scale = self.optional(f"{module}.input_scale")
        return Fp8Weight(values, scales, None if input_scale is None else input_scale.float().max())

    def cache_scales(self, attention: str) -> list[Tensor]:
        """Of an FP8 cache's keys and values. ModelOpt and compressed-tensors name them apart."""
        scales = []
        for part in "kv":
            names = (f"{attention}.{part}_proj.{part}_scale", f"{attention}.{part}_scale")
            found = [self.stored(name).float().max() for name in names if name in self._files]
            scales.append(found[0] if found else torch.ones((), device=self.device))
        return scales

    def linear(self, *modules: str) -> Linear:
        """One product for all of `modules`, which share an input; their outputs are joined."""
        parts = [self.matrix(module) for module in modules]
        bias = None
        if f"{modules[0]}.bias" in self._files:
            bias = torch.cat([self.stored(f"{module}.bias") for module in modules])
        plain = [part for part in parts if isinstance(part, Tensor)]
        quantized = [part for part in parts if isinstance(part, Fp8Weight)]
        if not quantized:
            return make_linear(torch.cat(plain) if len(plain) > 1 else plain[0], bias, self.dtype)
        if plain:
            raise SetupError(f"{' and '.join(modules)} must all be FP8, or none of them")
        return self._make_fp8(join(quantized), bias, self.dtype)


def join(parts: list[Fp8Weight]) -> Fp8Weight:
    input_scales = [part.input_scale for part in parts if part.input_scale is not None]
    return Fp8Weight(
        torch.cat([part.values for part in parts]),
        torch.cat([part.scales for part in parts]),
        torch.stack(input_scales).max() if input_scales else None,
    )
