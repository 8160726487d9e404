"""The tokenizers and chat templates of a config's models."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from weakref import WeakValueDictionary

from headrace.core.config.models import NO_SOURCE, Checkpoint, Llm
from headrace.core.config.schema import Config
from headrace.core.errors import SetupError
from headrace.core.hub import TEXT_FILES, fetch_text_files, files_in
from headrace.core.text.codec import TextCodec
from headrace.scheduler.fleet.texts import ConfiguredTexts

Sources = tuple[Config, str | None, Path | None]

_in_use: WeakValueDictionary[object, TextCodec] = WeakValueDictionary()


@dataclass(frozen=True, slots=True)
class Codecs:
    by_model: Mapping[str, TextCodec] = field(default_factory=dict)
    """That of each model's own `source`."""
    for_any_model: TextCodec | None = None
    """From --tokenizer: for every token-id model that the replicas turn out to hold."""
    sources: Sources = field(default_factory=lambda: (Config(), None, None))
    """The arguments of `load`, with which a worker can load the same."""
    by_pool: Mapping[str, Mapping[str, TextCodec]] = field(default_factory=dict)
    """By model and pool, only where a pool's tokenizer, template or context is not its model's."""
    for_counting: Mapping[str, TextCodec] = field(default_factory=dict)
    """Of the models that only OpenAI servers serve."""

    @classmethod
    def load(cls, config: Config, tokenizer: str | None = None, store: Path | None = None) -> Self:
        """With a `store`, nothing is loaded for the chart's pools: their builds have it all."""
        llms = {
            name: _without_charted(llm) if store else llm for name, llm in config.models.items()
        }
        llms = {name: llm for name, llm in llms.items() if not llm.is_openai}
        by_model = {name: _codec_of(llm, llm.checkpoint) for name, llm in llms.items()}
        by_pool = {
            name: others
            for name, llm in llms.items()
            if (others := _other_codecs(name, llm, by_model[name]))
        }
        for name, codec in by_model.items():
            for each in (codec, *by_pool.get(name, {}).values()):
                each.generation.require_support(f"models.{name}")
        shared = _codec(fetch_text_files(Checkpoint(source=tokenizer))) if tokenizer else None
        for_counting = {
            name: _codec_of(llm, llm.checkpoint)
            for name, llm in config.models.items()
            if _is_only_counted(llm)
        }
        return cls(by_model, shared, (config, tokenizer, store), by_pool, for_counting)

    def in_pool(self, model: str, pool: str | None) -> TextCodec | None:
        if pool and model in self.by_pool and pool in self.by_pool[model]:
            return self.by_pool[model][pool]
        return self.by_model.get(model)

    def configured(self, config: Config) -> ConfiguredTexts:
        store = self.sources[2]
        by_place = {
            (name, pool): codec
            for name, llm in config.models.items()
            for pool in (_without_charted(llm) if store else llm).pools
            if (codec := self.in_pool(name, pool))
        }
        return ConfiguredTexts(self.by_model, by_place, self.for_any_model, store)


def _is_only_counted(llm: Llm) -> bool:
    """Behind one `url`, the source may be a vendor's name for a model."""
    has_a_fleet = any(each.openai and not each.openai.url for each in llm.pools.values())
    return llm.is_openai and has_a_fleet and llm.source != NO_SOURCE


def _without_charted(llm: Llm) -> Llm:
    pools = {
        key: each for key, each in llm.pools.items() if not (each.kubernetes and each.is_built)
    }
    return llm.model_copy(update={"pools": pools})


def _other_codecs(name: str, llm: Llm, own: TextCodec) -> dict[str, TextCodec]:
    """Checkpoints that read text alike share one codec, so a request is tokenized once for all."""
    found: dict[str, TextCodec] = {}
    for pool in filter(llm.has_own_checkpoint, llm.pools):
        codec = _codec_of(llm, llm.checkpoint_in(pool))
        if own.chat and not codec.chat:
            raise SetupError(
                f"models.{name}.pools.{pool}: its source has no chat template, and the model's "
                "has one; save the checkpoint with its tokenizer's template"
            )
        if not own.can_stand_for(codec):
            found[pool] = next(filter(codec.can_stand_for, found.values()), codec)
    return found


def _codec_of(llm: Llm, checkpoint: Checkpoint) -> TextCodec:
    limit = llm.of_checkpoint(checkpoint).context_limit
    return _codec(fetch_text_files(checkpoint), limit).configured(llm)


def _codec(folder: Path, context_limit: int | None = None) -> TextCodec:
    """A reload keeps one whose files are unchanged: loading it again leaves tens of MB behind."""
    files = {each.name: each.stat() for each in files_in(folder, TEXT_FILES) if each.is_file()}
    marks = frozenset(
        (name, each.st_ino, each.st_ctime_ns, each.st_size) for name, each in files.items()
    )
    if (codec := _in_use.get(key := (folder, context_limit, marks))) is None:
        codec = _in_use[key] = TextCodec(folder, context_limit)
    return codec
