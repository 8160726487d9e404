"""What each local pool serves: its current built version, or else its sources as they are."""

from pathlib import Path
from typing import Any

from headrace.builders.adapters import checked_adapters
from headrace.builders.build.assemble import is_built_from
from headrace.builders.build.limits import about
from headrace.builders.store import Manifest, Store
from headrace.builders.tensorrt.limits import check_runtime
from headrace.control.local.exports import fetch_or_export
from headrace.core.builds import BuiltText
from headrace.core.checkpoint import Architecture
from headrace.core.config.models import Checkpoint, Llm
from headrace.core.config.schema import Config
from headrace.core.errors import SetupError
from headrace.core.hub import fetch_llm, fetch_text_files
from headrace.runtime.encoders.folders import check_settings
from headrace.scheduler.pipeline.codecs import Codecs


def starting_version(config: Config, pool: str) -> Path | None:
    """An edited config must not quietly serve an old build. A rollback is old on purpose."""
    store = Store(config.store)
    history, version = store.history(pool), store.current(pool)
    if version is None:
        if any(llm.engine.needs_build for llm in config.llms_in(pool).values()):
            raise SetupError(f"the pool {pool} has to be built first; run `headrace build`")
        return None
    rolled_back = history.current != history.versions[-1]
    if not rolled_back and not is_built_from(Manifest.read(version), config, pool):
        raise SetupError(f"the pool {pool} was built from other settings; run `headrace build`")
    _check_holds(config, pool, version)
    return version


def built_version(config: Config, pool: str) -> Path | None:
    """The newest that was published from these settings, whatever has been published since."""
    store = Store(config.store)
    matching = {each.version for each in store.manifests(pool) if is_built_from(each, config, pool)}
    published = [each for each in store.history(pool).versions if each in matching]
    return store.folder(pool, published[-1]) if published else None


def with_built_text(config: Config) -> Config:
    """The gateway must tokenize as the version that is served does, and needs no Hub for it."""
    versions: dict[str, dict[str, Path]] = {name: {} for name in config.models}
    for pool in config.built_pools:
        find = starting_version if pool in config.local_pools else built_version
        if version := find(config, pool):
            for name in config.llms_in(pool):
                versions[name][pool] = version
    models = {name: _as_built(llm, name, versions[name]) for name, llm in config.models.items()}
    return config.model_copy(update={"models": models})


def check_can_follow(config: Config, codecs: Codecs, pool: str, version: Path) -> None:
    _check_holds(config, pool, version)
    for name in config.llms_in(pool):
        codec = BuiltText.read(version, name).load()
        running = codecs.in_pool(name, pool)
        assert running
        if not codec.is_like(running) or codec.context_tokens < running.context_tokens:
            raise SetupError(
                f"{name} has another tokenizer or a shorter context; restart to serve it"
            )


def check_same_text(old: Config, new: Config, pool: str, running: Codecs, reloaded: Codecs) -> None:
    """A reload reads the newest build's tokenizer, to which the replicas may never have moved."""
    for name in old.llms_in(pool).keys() & new.llms_in(pool).keys():
        before, after = running.in_pool(name, pool), reloaded.in_pool(name, pool)
        if before and after and not before.is_like(after):
            raise SetupError(
                f"{name} would have another tokenizer than the running pool {pool}; restart, or "
                "give the new checkpoint a pool of its own"
            )


def check_architecture(llm: Llm) -> None:
    check_runtime("torch", Architecture.read(fetch_text_files(llm), llm.source), 1)


def download_models(config: Config) -> None:
    pools = [pool for pool in config.local_pools if not starting_version(config, pool)]
    llms = [llm for pool in pools for llm in config.llms_in(pool).values()]
    for llm in llms:  # refuse any of them before fetching gigabytes of another
        check_architecture(llm)
    check_local_adapters(config)
    encoders = [each for pool in pools for each in config.encoders_in(pool).values()]
    for encoder in encoders:
        check_settings(encoder)
    for llm in llms:
        fetch_llm(llm)
    for encoder in encoders:
        fetch_or_export(encoder)


def check_local_adapters(config: Config) -> None:
    """Those that no build holds. Their files may have changed, though the config has not."""
    for pool in config.local_pools:
        if not Store(config.store).current(pool):
            for name, llm in config.llms_in(pool).items():
                with about(name):
                    checked_adapters(llm)


def _check_holds(config: Config, pool: str, version: Path) -> None:
    wanted = config.llms_in(pool).keys() | config.encoders_in(pool).keys()
    held = Manifest.read(version).models
    missing = wanted - held.keys()
    for name, llm in config.llms_in(pool).items():
        missing |= llm.adapters.keys() - (held[name].adapters if name in held else ())
    if missing:
        raise SetupError(
            f"version {version.name} of the pool {pool} does not hold {min(missing)}; it needs "
            "the config that it was built from"
        )


def _as_built(llm: Llm, name: str, versions: dict[str, Path]) -> Llm:
    """Each pool gets a source and a context of its own: its build's, or else the config's."""
    built = {pool: BuiltText.read(version, name) for pool, version in versions.items()}
    texts = {
        llm.checkpoint_in(pool): Checkpoint(source=str(each.folder)) for pool, each in built.items()
    }

    def text_of(checkpoint: Checkpoint) -> dict[str, Any]:
        return texts.get(checkpoint, checkpoint).model_dump()

    pools = {}
    for key, pool in llm.pools.items():
        served = llm.in_pool(key)
        context = built.get(key, served).context_tokens
        pools[key] = pool.model_copy(
            update=text_of(served.checkpoint) | {"context_tokens": context}
        )
    return llm.model_copy(update=text_of(llm.checkpoint) | {"context_tokens": None, "pools": pools})
