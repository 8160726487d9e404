"""Putting a pool's finished steps together as a version, which is probed before it appears."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from headrace.builders.build.llm_plan import REPORT, LlmPlan
from headrace.builders.build.plan import BuildPlan
from headrace.builders.build.sources import Source
from headrace.builders.build.steps import fingerprint
from headrace.builders.machine import compute_capability, installed_version
from headrace.builders.repository.check import find_problems
from headrace.builders.repository.files import (
    ENGINE,
    REPOSITORY,
    TEXT,
    WEIGHTS,
    Built,
    repository_files,
    write_repository,
)
from headrace.builders.store import MANIFEST, BuiltModel, Manifest, checksums
from headrace.builders.tensorrt.engine import BuiltEngine
from headrace.core.checkpoint import read_settings
from headrace.core.config.schema import Config
from headrace.core.errors import SetupError
from headrace.core.files import locked, new_folder
from headrace.core.hub import TEXT_FILES, files_in
from headrace.core.names import CLASSIFIER

Probe = Callable[[BuildPlan, Path], Mapping[str, dict[str, Any]]]
"""Serves a draft repository, and gives a report for each LLM, or raises."""


def settings_fingerprint(config: Config, pool: str) -> str:
    """Of those parts of a config that decide what a pool answers."""
    models = {**config.llms_in(pool), **config.encoders_in(pool)}
    unimportant = {"pools", "slo", "gate", "probes", "timeout_ms"}
    dumps = {
        name: each.model_dump(exclude=unimportant, exclude_defaults=True)
        for name, each in models.items()
    }
    return fingerprint(dumps, config.examples if CLASSIFIER in models else None)


class Assembly:
    def __init__(self, plan: BuildPlan) -> None:
        self._plan = plan
        self._cache = plan.store.cache
        self._engines = {
            name: BuiltEngine.read(self._cache / llm.compiled.name)
            for name, llm in plan.llms.items()
            if llm.compiled
        }
        sources = {name: llm.source for name, llm in plan.llms.items()} | plan.encoders
        self._sources = {name: source for name, source in sources.items() if source}
        self._steps = [step.name for step in plan.steps]
        revisions = {name: source.revision for name, source in self._sources.items()}
        self._settings = settings_fingerprint(plan.config, plan.pool)
        self.version = fingerprint(self._files(""), self._steps, revisions, self._settings)
        self.folder = plan.store.folder(plan.pool, self.version)

    def run(self, probe: Probe | None) -> None:
        with locked(self._cache / f"version-{self.version}.lock"):
            if self.folder.exists():
                return
            with new_folder(self.folder) as draft:
                repository = draft / REPOSITORY
                write_repository(self._files(self.version), repository)
                self._add_weights(repository)
                if problems := find_problems(repository):
                    raise SetupError(f"the new repository is unsound: {problems[0]}")
                manifest = self._manifest(
                    repository, probe(self._plan, repository) if probe else {}
                )
                (draft / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")

    def _files(self, version: str) -> dict[str, str]:
        plan = self._plan
        return repository_files(plan.config, plan.pool, Built(version, plan.settled, self._engines))

    def _add_weights(self, repository: Path) -> None:
        for name, source in self._sources.items():
            folder, llm = repository / name / "1", self._plan.llms.get(name)
            if llm:
                _place(source.folder, TEXT_FILES, folder / TEXT, link=False)
            if llm and llm.compiled:
                _place(self._cache / llm.compiled.name, ["*.json", "*.engine"], folder / ENGINE)
            elif llm and llm.quantized:
                _place(self._cache / llm.quantized.name, ["*"], folder / WEIGHTS)
            else:
                source.download()
                # A user's own files may be overwritten in place, which a link would follow.
                _place(source.folder, source.patterns, folder / WEIGHTS, link=source.on_hub)

    def _manifest(self, repository: Path, probes: Mapping[str, dict[str, Any]]) -> Manifest:
        tools = sorted({"headrace", *(tool for step in self._plan.steps for tool in step.tools)})
        return Manifest(
            pool=self._plan.pool,
            version=self.version,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            tools={tool: version for tool in tools if (version := installed_version(tool))},
            compute_capability=compute_capability() if self._engines else None,
            models={
                name: self._model(source, self._plan.llms.get(name), probes.get(name))
                for name, source in self._sources.items()
            },
            settings=self._settings,
            steps=self._steps,
            checksums=checksums(repository),
        )

    def _model(
        self, source: Source, llm: LlmPlan | None, probe: dict[str, Any] | None
    ) -> BuiltModel:
        model = BuiltModel(source=source.checkpoint.source, revision=source.revision, probe=probe)
        if llm and llm.architecture:
            model.runtime = llm.llm.engine.runtime
            model.engine = llm.llm.engine.model_dump(exclude_none=True)
            model.context_tokens = llm.llm.context_tokens
            model.fp8 = asdict(llm.architecture.fp8) if llm.architecture.fp8 else None
            model.gate = read_settings(self._cache / llm.gate.name / REPORT) if llm.gate else None
        return model


def _place(source: Path, patterns: Iterable[str], out: Path, *, link: bool = True) -> None:
    """Hard links cost no disk, and outlive the pruning of what they came from."""
    for path in files_in(source, list(patterns)):
        target = out / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        if link:
            with suppress(OSError):  # such as another disk
                target.hardlink_to(path.resolve())
        if not target.exists():
            shutil.copyfile(path, target)
