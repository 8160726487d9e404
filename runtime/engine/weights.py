"""Reading a checkpoint's safetensors files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.core.checkpoint import Architecture
from headrace.core.errors import SetupError
from headrace.core.tensors import EMBEDDINGS, HEAD, check_tensors, plain_name, weight_files
from headrace.runtime.engine.experts import ExpertLinear, Stack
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
        self._scaled = scaled
        self._make_fp8 = make_scaled_linear if scaled else make_emulated_linear
        self.device = device
        self.dtype = dtype
        self.modules_of: WeakKeyDictionary[Linear, tuple[str, ...]] = WeakKeyDictionary()
        """Those that each product joins."""
        self._folder = folder
        self._files: dict[str, tuple[Any, str]] = {}
        """By each tensor's plain name: its file, and its name there."""
        for name in weight_files(folder):
            try:
                file: Any = safe_open(folder / name, framework="pt")
            except (OSError, SafetensorError) as error:
                raise SetupError(f"cannot read {folder / name}: {error}") from None
            keys = file.keys()
            self._files |= {plain_name(key): (file, key) for key in keys}

    def check(self, architecture: Architecture) -> None:
        """That these are the tensors of that model, with none missing and none to spare."""
        shapes = {
            name: file.get_slice(key).get_shape() for name, (file, key) in self._files.items()
        }
        check_tensors(architecture, shapes, f"the checkpoint in {self._folder}")

    @property
    def embeddings_module(self) -> str:
        return (EMBEDDINGS if EMBEDDINGS in self._files else HEAD).removesuffix(".weight")

    @property
    def head_module(self) -> str:
        """A checkpoint's own head counts, even if its config says that the head is tied."""
        return (HEAD if HEAD in self._files else EMBEDDINGS).removesuffix(".weight")

    def stored(self, name: str) -> Tensor:
        """A tensor on the device, in the checkpoint's own precision."""
        if name not in self._files:
            raise SetupError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        file, key = self._files[name]
        tensor: Tensor = file.get_tensor(key)
        if tensor.dtype not in _DTYPES:
            raise SetupError(f"{name} is {tensor.dtype}; it must be FP8, or have 16 or 32 bits")
        return tensor.to(self.device)

    def optional(self, name: str) -> Tensor | None:
        return self.stored(name) if name in self._files else None

    def vector(self, name: str) -> Tensor:
        if (tensor := self.stored(name)).dtype == FP8:
            raise SetupError(f"{name} is FP8; only the layers' projections and the head may be")
        return tensor.to(self.dtype)

    def matrix(self, module: str) -> Tensor | Fp8Weight:
        """Where one tensor stacks all experts, their rows follow each other."""
        values = self.stored(f"{module}.weight").flatten(0, -2)
        if values.dtype != FP8:
            return quantize(values) if self._quantizes and ".layers." in module else values
        scales = self.stored(f"{module}.weight_scale").float().flatten()
        scales = scales.repeat_interleave(len(values) // len(scales))
        input_scale = self.optional(f"{module}.input_scale")
        return Fp8Weight(values, scales, None if input_scale is None else input_scale.float().max())

    def cache_scales(self, attention: str) -> list[Tensor]:
        """Of an FP8 cache's keys and values. ModelOpt and compressed-tensors name them apart."""
        scales = []
        for part in "kv":
            ends = (f"{part}_proj.{part}_scale", f"{part}_scale", f"{part}_proj.output_scale")
            names = [f"{attention}.{each}" for each in ends]
            found = [self.stored(name).float().max() for name in names if name in self._files]
            scales.append(found[0] if found else torch.ones((), device=self.device))
        return scales

    def linear(self, *modules: str) -> Linear:
        """One product for all of `modules`, which share an input; their outputs are joined."""
        bias = None
        if f"{modules[0]}.bias" in self._files:
            bias = torch.cat([self.stored(f"{module}.bias") for module in modules])
        weight = self._joined(modules)
        if isinstance(weight, Tensor):
            linear = make_linear(weight, bias, self.dtype)
        else:
            linear = self._make_fp8(weight, bias, self.dtype)
        self.modules_of[linear] = modules
        return linear

    def expert_linear(self, count: int, *modules: str) -> ExpertLinear:
        """The same for `count` experts. They share the largest of their static input scales."""
        weight = self._joined([*{each.format(n): None for n in range(count) for each in modules}])
        if self.device.type == "cpu" and not self._scaled:  # apart, a CPU can pack them
            linears = _each_expert(weight, count, self.dtype)
            return lambda expert, rows: linears[expert](rows)
        if isinstance(weight, Tensor):
            return Stack(weight.to(self.dtype).view(count, -1, weight.shape[1]))
        values = weight.values if self._scaled else weight.values.to(self.dtype)
        scales = weight.scales.view(count, -1)
        return Stack(values.view(*scales.shape, -1), scales, weight.input_scale)

    def _joined(self, modules: Sequence[str]) -> Tensor | Fp8Weight:
        parts = [self.matrix(module) for module in modules]
        plain = [part for part in parts if isinstance(part, Tensor)]
        quantized = [part for part in parts if isinstance(part, Fp8Weight)]
        if not quantized:
            return torch.cat(plain) if len(plain) > 1 else plain[0]
        if plain:
            raise SetupError(f"{modules[0]} to {modules[-1]} must all be FP8, or none of them")
        return join(quantized)


def _each_expert(weight: Tensor | Fp8Weight, count: int, dtype: torch.dtype) -> list[Linear]:
    if isinstance(weight, Tensor):
        return [make_linear(each, None, dtype) for each in weight.chunk(count)]
    return [
        make_emulated_linear(Fp8Weight(values, scales, weight.input_scale), None, dtype)
        for values, scales in zip(
            weight.values.chunk(count), weight.scales.chunk(count), strict=True
        )
    ]


def join(parts: list[Fp8Weight]) -> Fp8Weight:
    input_scales = [part.input_scale for part in parts if part.input_scale is not None]
    return Fp8Weight(
        torch.cat([part.values for part in parts]),
        torch.cat([part.scales for part in parts]),
        torch.stack(input_scales).max() if input_scales else None,
    )
