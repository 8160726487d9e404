"""Adapters as `LLM` must be shown them, to compute what PEFT does.

It scales by one `lora_alpha` and reads no pattern, and it fills in a missing K or V projection at
the queries' size. So each adapter is written again: with its scales in its weights, one rank, and
every projection that any adapter has.
"""

import importlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch.nn.functional import pad

from headrace.core.adapters.updates import DOWN, PREFIX, UP, projections
from headrace.core.checkpoint import Architecture
from headrace.core.names import ADAPTER_SETTINGS, ADAPTER_WEIGHTS
from headrace.runtime.engine.adapter_weights import AdapterFile

_THEIR_NAMES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
}
_JOINED = ({"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"})
_RANK_STEP = 8


def show_adapters(
    folders: Mapping[str, Path], base: Architecture, out: Path, max_batch_size: int
) -> tuple[Any, dict[str, Any]]:
    """Write them under `out`. Gives `LLM`'s `lora_config`, and each adapter's `LoRARequest`."""
    files = {name: AdapterFile(name, folder, base) for name, folder in folders.items()}
    kinds = {_kind(module) for file in files.values() for module in file.updates}
    kinds = kinds.union(*(group for group in _JOINED if group & kinds))
    modules = [each for each in projections(base) if _kind(each) in kinds]
    request_of = importlib.import_module("tensorrt_llm.executor.request").LoRARequest
    requests, ranks = {}, []
    for number, (name, file) in enumerate(files.items(), start=1):
        ranks.append(_write(file, modules, folder := out / str(number)))
        requests[name] = request_of(name, number, str(folder))  # its cache is keyed by the number
    config = importlib.import_module("tensorrt_llm.lora_helper").LoraConfig(
        lora_target_modules=[theirs for ours, theirs in _THEIR_NAMES.items() if ours in kinds],
        max_lora_rank=max(ranks),
        max_loras=min(len(files), max_batch_size),
        max_cpu_loras=len(files),
    )
    return config, requests


def _write(file: AdapterFile, modules: list[str], folder: Path) -> int:
    rank = -(-max(each.rank for each in file.updates.values()) // _RANK_STEP) * _RANK_STEP
    tensors = {}
    for module in modules:
        down, up = (pad(each, (0, 0, 0, rank - len(each))) for each in file.factors(module))
        tensors[f"{PREFIX}{module}.{DOWN}"] = down.contiguous()
        tensors[f"{PREFIX}{module}.{UP}"] = up.t().contiguous()
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    settings["target_modules"] = sorted(set(map(_kind, modules)))
    (folder / ADAPTER_SETTINGS).write_text(json.dumps(settings), encoding="utf-8")
    return rank


def _kind(module: str) -> str:
    return module.rpartition(".")[2]
