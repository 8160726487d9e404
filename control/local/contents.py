"""What a local replica is started with, and how that differs between two configs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from headrace.builders.build.assemble import model_fingerprints
from headrace.builders.build.steps import fingerprint
from headrace.builders.repository.files import (
    ADAPTERS,
    REPOSITORY,
    UNUSED_BY_ROUTER,
    has_router,
    repository_files,
)
from headrace.builders.store import Manifest
from headrace.control.local.adapter_copies import AdapterCopy, copy_of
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
    adapters: Mapping[str, HeldAdapter]
    """Those that no build holds, as they were when the config was read."""
    copies: Mapping[str, AdapterCopy]
    """Of those of them that are folders. One from the Hub is pinned to its commit."""
    routes: str
    """What tells its router's intents from others. The gateway has its own, so it needs none."""

    @classmethod
    def read(cls, config: Config, pool: str, version: Path | None) -> Self:
        """It reads files, and may ask the Hub about an adapter."""
        adapters = {} if version else _find_adapters(config, pool)
        copies = {name: copy_of(each) for name, each in adapters.items() if not each.revision}
        found = _of_build(config, pool, version) if version else _of_sources(config, pool, adapters)
        if CLASSIFIER in found:  # these two call all the rest
            found |= dict.fromkeys((ROUTER, ENSEMBLE), fingerprint(found, str(version)))
        routes = "" if version or not has_router(config, pool) else _of_intents(config)
        return cls(config, pool, version, found, adapters, copies, routes)

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self.identities)

    @property
    def memberships(self) -> dict[str, Membership]:
        return {
            name: Membership(
                self.pool,
                flat_name(name),
                model.checkpoint_in(self.pool),
                "" if self.version else self.identities[name],
            )
            for name, model in self.config.pooled.items()
            if name in self.identities
        }

    def can_stand_for(self, wanted: Self) -> bool:
        """Whether a replica that was started with these holds just what the gateway wants."""
        if self.version or wanted.version:
            return self.version == wanted.version
        return self.identities == wanted.identities

    def shared_with(self, wanted: Self, served: frozenset[str] = frozenset()) -> frozenset[str]:
        """What a replica may serve of `wanted` until it is replaced.

        An LLM that it has `served` so far goes on with its old source and settings, as it would
        with an old build, or one new replica would get all the pool's requests. An encoder does
        not, since two sources' vectors cannot be compared.
        """
        if self.can_stand_for(wanted):
            return wanted.names
        same = frozenset(name for name, _ in self.identities.items() & wanted.identities.items())
        llms = self.config.llms_in(self.pool).keys() & wanted.config.llms_in(self.pool).keys()
        return same | (served & llms)

    def repository(self) -> Path | Mapping[str, str | Path]:
        if self.version:
            return self.version / REPOSITORY
        listed = dict(self.adapters)
        links: dict[str, Path] = {}
        for name, copy in self.copies.items():
            folder = f"{ADAPTERS}/{listed[name].digest}"
            listed[name] = listed[name].model_copy(update={"source": f"./{folder}"})
            model = flat_name(self.config.adapter_bases[name])
            links |= {f"{model}/1/{folder}/{file}": path for file, path in copy.paths.items()}
        return {**repository_files(self.config, self.pool, adapters=listed), **links}


def _find_adapters(config: Config, pool: str) -> dict[str, HeldAdapter]:
    llms = config.llms_in(pool).values()
    return {name: HeldAdapter.find(each) for llm in llms for name, each in llm.adapters.items()}


def _of_intents(config: Config) -> str:
    intents = config.intents.items()
    return fingerprint({name: each.model_dump(exclude=UNUSED_BY_ROUTER) for name, each in intents})


def _of_sources(config: Config, pool: str, adapters: Mapping[str, HeldAdapter]) -> dict[str, str]:
    bases = config.adapter_bases
    found = {name: f"{bases[name]} {each.digest}" for name, each in adapters.items()}
    return model_fingerprints(config, pool) | found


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
