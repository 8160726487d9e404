"""What each local pool serves: its current built version, or else its sources as they are."""

from pathlib import Path

from headrace.builders.build.assemble import settings_fingerprint
from headrace.builders.repository.files import REPOSITORY, TEXT
from headrace.builders.store import Manifest, Store
from headrace.builders.tensorrt.limits import check_runtime
from headrace.core.checkpoint import Architecture
from headrace.core.config.schema import Config, Llm
from headrace.core.errors import SetupError
from headrace.core.hub import fetch_encoder, fetch_llm, fetch_text_files
from headrace.core.text.codec import TextCodec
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
    if not rolled_back and Manifest.read(version).settings != settings_fingerprint(config, pool):
        raise SetupError(f"the pool {pool} was built from other settings; run `headrace build`")
    _check_holds(config, pool, version)
    return version


def with_built_text(config: Config) -> Config:
    """The gateway must tokenize as the version that is served does, and needs no Hub for it."""
    models = dict(config.models)
    for pool in config.local_pools:
        if version := starting_version(config, pool):
            models |= {
                name: _as_built(models[name], name, version) for name in config.llms_in(pool)
            }
    return config.model_copy(update={"models": models})


def check_can_follow(config: Config, codecs: Codecs, pool: str, version: Path) -> None:
    _check_holds(config, pool, version)
    for name, llm in config.llms_in(pool).items():
        built = _as_built(llm, name, version)
        codec, running = TextCodec(Path(built.source), built.context_limit), codecs.by_model[name]
        if codec.identity != running.identity or codec.context_tokens < running.context_tokens:
            raise SetupError(
                f"{name} has another tokenizer or a shorter context; restart to serve it"
            )


def check_architecture(llm: Llm) -> None:
    check_runtime("torch", Architecture.read(fetch_text_files(llm), llm.source), 1)


def download_models(config: Config) -> None:
    pools = [pool for pool in config.local_pools if not starting_version(config, pool)]
    llms = [llm for pool in pools for llm in config.llms_in(pool).values()]
    for llm in llms:  # refuse any of them before fetching gigabytes of another
        check_architecture(llm)
    for llm in llms:
        fetch_llm(llm)
    for pool in pools:
        for encoder in config.encoders_in(pool).values():
            fetch_encoder(encoder)


def _check_holds(config: Config, pool: str, version: Path) -> None:
    wanted = config.llms_in(pool).keys() | config.encoders_in(pool).keys()
    if missing := wanted - Manifest.read(version).models.keys():
        raise SetupError(f"version {version.name} of the pool {pool} does not hold {min(missing)}")


def _as_built(llm: Llm, name: str, version: Path) -> Llm:
    text = version / REPOSITORY / name / "1" / TEXT
    context_tokens = Manifest.read(version).models[name].context_tokens
    return llm.model_copy(update={"source": str(text), "context_tokens": context_tokens})
