"""All that a build will do for one pool, checked before it does any of it."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from headrace.builders.adapters import checked_adapters
from headrace.builders.build import limits
from headrace.builders.build.llm_plan import LlmPlan
from headrace.builders.build.scoring import Scoring
from headrace.builders.build.sources import Source
from headrace.builders.build.steps import Step
from headrace.builders.machine import compute_capability, installed_version
from headrace.builders.store import Store
from headrace.builders.tensorrt.limits import (
    check_gpu,
    check_parallelism,
    check_pool,
    check_runtime,
    check_speculation,
)
from headrace.core.adapters.held import HeldAdapter
from headrace.core.config.models import Checkpoint, Llm
from headrace.core.config.schema import Config
from headrace.core.errors import ConfigError, SetupError
from headrace.core.hub import OutOfReach

_EXTRAS = {"torch": "build", "transformers": "build", "nvidia-modelopt": "build", "onnx": "local"}


class BuildPlan:
    def __init__(self, config: Config, config_path: Path, pool: str, *, dry_run: bool) -> None:
        self.config = config
        self.pool = pool
        self.store = Store(config.store)
        self.unchecked: list[str] = []
        """Why a dry run could not look at a model."""
        self._dry_run = dry_run
        self.encoders = {name: self._find(each) for name, each in config.encoders_in(pool).items()}
        self.exports = {
            name: source.export_step()
            for name, source in self.encoders.items()
            if source and source.needs_export
        }
        self.llms: dict[str, LlmPlan] = {}
        self.adapters: dict[str, dict[str, HeldAdapter]] = {}
        """By model, and by their own names."""
        for name, llm in config.llms_in(pool).items():
            with limits.about(name):
                scoring = Scoring(config, config_path.resolve(), name)
                self.llms[name] = LlmPlan(llm, self._find(llm), scoring)
                self._check(name, self.llms[name])
                self.adapters[name] = self._find_adapters(llm)
        self.settled = self._sharing_gpus()

    @property
    def named_steps(self) -> list[tuple[str, Step]]:
        """Each with its model's name."""
        of_llms = [(name, step) for name, plan in self.llms.items() for step in plan.steps]
        return [*of_llms, *self.exports.items()]

    @property
    def steps(self) -> list[Step]:
        return [step for _, step in self.named_steps]

    def _find(self, checkpoint: Checkpoint) -> Source | None:
        try:
            return Source.find(checkpoint)
        except OutOfReach as error:
            if not self._dry_run:
                raise
            self.unchecked.append(str(error))
            return None

    def _find_adapters(self, llm: Llm) -> dict[str, HeldAdapter]:
        try:
            return checked_adapters(llm)
        except OutOfReach as error:
            if not self._dry_run:
                raise
            self.unchecked.append(str(error))
            return {}

    def _check(self, name: str, plan: LlmPlan) -> None:
        engine, model = plan.llm.engine, plan.architecture
        if engine.ranks > 1 and len(self.config.llms_in(self.pool)) > 1:
            raise ConfigError(f"it spans GPUs, so it cannot share the pool {self.pool}")
        check_pool({each.llm.engine.runtime for each in self.llms.values()})
        if model:
            check_parallelism(model, engine.tensor_parallel, engine.pipeline_parallel)
            check_runtime(engine.runtime, model, engine.pipeline_parallel)
        check_speculation(engine, model)
        limits.check_tokens(plan.llm, plan.most_tokens, self.config.intents_of(name))

    def _sharing_gpus(self) -> dict[str, Llm]:
        """Each LLM's settings. Left alone, the first to load would take the whole cache."""
        settled = {name: plan.llm for name, plan in self.llms.items()}
        on_gpus = {
            name: (plan.llm, plan.architecture)
            for name, plan in self.llms.items()
            if plan.architecture and plan.llm.engine.runtime != "torch"
        }
        if unsized := [name for name, plan in self.llms.items() if plan.unscored]:
            limits.require_stated_caches(settled, unsized[0])
        if not on_gpus:
            return settled
        gpu_gb = min(llm.pools[self.pool].gpu_memory_gb for llm, _ in on_gpus.values())
        for name, tokens in limits.cache_tokens(on_gpus, gpu_gb).items():
            engine = settled[name].engine
            if len(settled) > 1 and engine.kv_cache_tokens is None:
                engine = engine.model_copy(update={"kv_cache_tokens": tokens})
                settled[name] = settled[name].model_copy(update={"engine": engine})
        return settled


def check_machine(plans: Sequence[BuildPlan]) -> None:
    """That the tools, the GPU and the disk are here for the steps that are left."""
    cache = plans[0].store.cache
    steps = {each.name: each for plan in plans for each in plan.steps if not each.is_done(cache)}
    for step in steps.values():
        for tool in step.tools:
            if tool in _EXTRAS and not installed_version(tool):
                advice = f"run pip install '.[{_EXTRAS[tool]}]'"
                raise SetupError(f"the {step.kind} step needs {tool}; {advice}")
        if step.kind == "compile" and not (shutil.which("trtllm-build") and compute_capability()):
            raise SetupError(
                "compiling needs trtllm-build and the GPU that will serve; build in the server "
                "image (see docker/), or try --dry-run"
            )
    for name, llm in (each for plan in plans for each in plan.llms.items()):
        if llm.architecture and llm.compiled and llm.compiled.name in steps:
            with limits.about(name):
                check_gpu(llm.architecture, compute_capability() or "0")
    to_download = sum(
        limits.weight_bytes(llm.original)
        for plan in plans
        for llm in plan.llms.values()
        if llm.source and llm.original and not any(llm.source.folder.glob("*.safetensors"))
        if any(step.name in steps for step in llm.steps)
    )
    needs = {cache: sum(step.size_bytes for step in steps.values())}
    needs[Path(HF_HUB_CACHE)] = to_download
    _check_disks(needs)


def _check_disks(needs: dict[Path, int]) -> None:
    by_disk: dict[int, int] = {}
    for folder, size_bytes in needs.items():
        existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        disk = existing.stat().st_dev
        by_disk[disk] = by_disk.get(disk, 0) + size_bytes
        if by_disk[disk] > (free := shutil.disk_usage(existing).free):
            raise SetupError(
                f"the build needs {by_disk[disk] / 1e9:.1f} GB on the disk of {folder}, which has "
                f"{free / 1e9:.1f} GB free; `headrace repository prune` may help"
            )
