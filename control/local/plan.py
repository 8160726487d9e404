"""Which replicas run on this machine, and what each gets of it."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from headrace.core.config.schema import Config
from headrace.core.errors import SetupError
from headrace.runtime.settings import GPU_SHARE_VARIABLE

_USABLE_GPU_SHARE = 0.9  # the rest is for CUDA's contexts and the encoders
_LEAST_GPU_SHARE = 0.01


@dataclass(frozen=True, slots=True)
class Slot:
    """A place for one replica. It outlasts restarts and changes of version."""

    pool: str
    index: int
    threads: int
    gpus: tuple[str, ...]
    gpu_share: float
    """Of its GPU's memory, for each of its LLMs."""
    llms: int

    @property
    def name(self) -> str:
        return f"{self.pool}-{self.index}"

    @property
    def environment(self) -> dict[str, str]:
        environment = {
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(self.threads)),
            "HF_HUB_OFFLINE": "1",  # the files are here already; a restart must not need the Hub
        }
        if self.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
            environment[GPU_SHARE_VARIABLE] = f"{self.gpu_share:.4f}"
        return environment


@dataclass(frozen=True, slots=True)
class Machine:
    gpus: Sequence[str]
    cores: int
    slots: Callable[[], list[Slot]]
    """Those of all the pools, with a replica or with none."""

    def spare_gpus(self) -> list[str]:
        taken = {gpu for each in self.slots() for gpu in each.gpus}
        return [gpu for gpu in self.gpus if gpu not in taken]

    def refitted(self, slot: Slot, config: Config) -> Slot:
        """Where its pool has gained or lost LLMs, they share what its neighbours leave."""
        llms = config.llms_in(slot.pool).values()
        slot = replace(slot, threads=_threads(config, self.cores))
        if len(llms) == slot.llms:
            return slot
        slot = replace(slot, llms=len(llms))
        if not (llms and set(slot.gpus) & set(self.gpus)):
            return slot
        near = {x.name: x for x in self.slots() if x.gpus == slot.gpus and x.name != slot.name}
        others = [each for each in near.values() if each.pool != slot.pool]
        left = _USABLE_GPU_SHARE - sum(each.gpu_share * each.llms for each in others)
        share = left / (1 + len(near) - len(others)) / len(llms)
        ranks = max((x.engine.ranks for x in llms if x.engine.runtime != "torch"), default=0)
        if share < _LEAST_GPU_SHARE or ranks > len(slot.gpus) or (ranks and near):
            raise SetupError(
                f"the GPU of {slot.name} has no room for its LLMs; restart, and the GPUs are "
                "shared anew"
            )
        return replace(slot, gpu_share=share)


def most_replicas(config: Config) -> dict[str, int]:
    scaled = {
        key: pool.autoscale.max for key, pool in config.scaled_pools.items() if pool.autoscale
    }
    return {pool: max(count, scaled.get(pool, 0)) for pool, count in config.local_pools.items()}


def plan_slots(
    config: Config, gpus: Sequence[str], cores: int, *, running: Collection[str] = ()
) -> list[Slot]:
    """TensorRT-LLM gets GPUs to itself. The rest are dealt out, and shared by the LLMs they get.

    The pools that are `running` have their slots and GPUs already, and only share the cores.
    """
    everywhere = [
        (pool, index) for pool, count in most_replicas(config).items() for index in range(count)
    ]
    places = [(pool, index) for pool, index in everywhere if pool not in running]
    llms = {pool: config.llms_in(pool).values() for pool in config.local_pools}
    free, which = list(gpus), "free" if running else "in all"
    given: dict[tuple[str, int], tuple[str, ...]] = {}
    for pool, index in places:
        if ranks := [llm.engine.ranks for llm in llms[pool] if llm.engine.runtime != "torch"]:
            if len(free) < max(ranks):
                raise SetupError(
                    f"the pool {pool} runs TensorRT-LLM, and each replica needs {max(ranks)} "
                    f"GPUs of its own; this machine has {len(gpus)} {which}"
                )
            given[pool, index] = tuple(free.pop(0) for _ in range(max(ranks)))
    sharing = sorted((each for each in places if each not in given), key=lambda p: -len(llms[p[0]]))
    for turn, place in enumerate(sharing):
        given[place] = (free[turn % len(free)],) if free else ("-1",) * bool(gpus)
    llms_on = Counter(given[pool, index] for pool, index in places for _ in llms[pool])
    shares = {gpus: _USABLE_GPU_SHARE / max(1, llms_on[gpus]) for gpus in given.values()}
    threads = _threads(config, cores)
    return [
        Slot(*place, threads, given[place], shares[given[place]], len(llms[place[0]]))
        for place in places
    ]


def _threads(config: Config, cores: int) -> int:
    """More threads than cores is several times slower than too few."""
    counts = most_replicas(config)
    llms = sum(count * len(config.llms_in(pool)) for pool, count in counts.items())
    return max(1, cores // max(sum(counts.values()), llms, 1))
