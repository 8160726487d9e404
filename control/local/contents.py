"""What a local replica is started with, and how that differs between two configs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from headrace.builders.build.assemble import model_fingerprints
from headrace.builders.build.steps import fingerprint
from headrace.builders.repository.files import REPOSITORY, repository_files
from headrace.builders.store import Manifest
from headrace.core.adapters.held import HeldAdapter
from headrace.core.config.schema import Config
from headrace.core.names import CLASSIFIER, ENSEMBLE, ROUTER, flat_name
from headrace.scheduler.fleet.specs import Membership


@dataclass(frozen=True, slots=True)
class Contents:
    config: Config
    pool: str
    version: Path | None
    """None serves the config's sources as they are."""
    identities: Mapping[str, str]
    """For each model and adapter that the config wants of the pool, what tells it from others."""

    @classmethod
    def read(cls, config: Config, pool: str, version: Path | None) -> Self:
        """It reads files, and may ask the Hub about an adapter."""
        found = _of_build(config, pool, version) if version else _of_sources(config, pool)
        if CLASSIFIER in found:  # these two call all the rest
            found |= dict.fromkeys((ROUTER, ENSEMBLE), fingerprint(found, str(version)))
        return cls(config, pool, version, found)

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self.identities)

    @property
    def memberships(self) -> dict[str, Membership]:
        held = self.identities.keys() & self.config.pooled.keys()
        return {name: Membership(self.pool, flat_name(name)) for name in held}

    def can_stand_for(self, wanted: Self) -> bool:
        """Whether a replica that was started with these holds just what is wanted."""
        if self.version or wanted.version:
            return self.version == wanted.version
        return self.identities == wanted.identities

    def shared_with(self, wanted: Self) -> frozenset[str]:
        if self.can_stand_for(wanted):
            return wanted.names
        return frozenset(name for name, _ in self.identities.items() & wanted.identities.items())

    def repository(self) -> Path | dict[str, str]:
        if self.version:
            return self.version / REPOSITORY
        return repository_files(self.config, self.pool)


def _of_sources(config: Config, pool: str) -> dict[str, str]:
    found = model_fingerprints(config, pool)
    for model, llm in config.llms_in(pool).items():
        for name, adapter in llm.adapters.items():
            found[name] = f"{model} {HeldAdapter.find(adapter).digest}"
    return found


def _of_build(config: Config, pool: str, version: Path) -> dict[str, str]:
    """Two builds of a model serve together while a pool moves, so its name is enough."""
    manifest, llms = Manifest.read(version), config.llms_in(pool)
    found = dict.fromkeys(llms.keys() | config.encoders_in(pool).keys(), "built")
    if CLASSIFIER in found:
        files = manifest.checksums.items()
        found[CLASSIFIER] = fingerprint([x for x in files if x[0].startswith(f"{CLASSIFIER}/1/")])
    for model, llm in llms.items():
        for name in llm.adapters:
            found[name] = f"{model} {manifest.models[model].adapters[name].digest}"
    return found
