"""Which replicas run on this machine, and what each gets of it."""

import os
import subprocess
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from headrace.core.config.schema import Config
from headrace.runtime.settings import GPU_SHARE_VARIABLE

_USABLE_GPU_SHARE = 0.9  # the rest is for CUDA's contexts and the encoders


@dataclass(frozen=True, slots=True)
class ReplicaPlan:
    pool: str
    index: int
    models: tuple[str, ...]
    environment: dict[str, str]

    @property
    def name(self) -> str:
        return f"{self.pool}-{self.index}"


def local_replicas(config: Config) -> dict[tuple[str, int], list[str]]:
    """The models of each (pool, index). Models whose pools have one name share its servers."""
    replicas: dict[tuple[str, int], list[str]] = {}
    for model, settings in config.pooled.items():
        for pool_name, pool in settings.pools.items():
            for index in range(pool.replicas or 0):
                replicas.setdefault((pool_name, index), []).append(model)
    return replicas


def plan_replicas(config: Config, gpus: Sequence[str], cores: int) -> list[ReplicaPlan]:
    """Deal the GPUs out in turn. The LLMs that meet on one share its memory equally."""
    replicas = local_replicas(config)
    llms = {key: sum(model in config.models for model in held) for key, held in replicas.items()}
    by_need = sorted(replicas, key=lambda key: -llms[key])
    gpu_of = {key: gpus[turn % len(gpus)] for turn, key in enumerate(by_need)} if gpus else {}
    llms_on = Counter(gpu for key, gpu in gpu_of.items() for _ in range(llms[key]))
    # More threads than cores is several times slower than too few.
    threads = max(1, cores // max(len(replicas), sum(llms.values()), 1))

    plans = []
    for key, held in replicas.items():
        environment = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
        if gpu := gpu_of.get(key):
            share = _USABLE_GPU_SHARE / max(1, llms_on[gpu])
            environment |= {"CUDA_VISIBLE_DEVICES": gpu, GPU_SHARE_VARIABLE: f"{share:.4f}"}
        plans.append(ReplicaPlan(*key, tuple(held), environment))
    return plans


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None:
        return [gpu for gpu in chosen.replace(" ", "").split(",") if gpu not in ("", "-1")]
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return listing.stdout.split()
