"""Reading a checkpoint's safetensors files."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.core.checkpoint import read_settings
from headrace.core.errors import SetupError
from headrace.runtime.engine.linear import Linear, make_linear

_PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Weights:
    """Hands out tensors by name, one at a time, so that loading needs little spare memory."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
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
        if tensor.dtype not in _PLAIN_DTYPES:
            raise SetupError(f"{name} is {tensor.dtype}; the built-in engine takes 16 or 32 bits")
        return tensor.to(self.device)

    def vector(self, name: str) -> Tensor:
        return self.stored(name).to(self.dtype)

    def linear(self, *modules: str) -> Linear:
        """One product for all of `modules`, which share an input; their outputs are joined."""
        parts = [self.stored(f"{module}.weight") for module in modules]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        bias = None
        if f"{modules[0]}.bias" in self._files:
            bias = torch.cat([self.stored(f"{module}.bias") for module in modules])
        return make_linear(weight, bias, self.dtype)
