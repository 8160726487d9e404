"""What the names that clients use stand for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from headrace.core.config.schema import Checkpoint, Config
from headrace.core.errors import Code, RequestError, SetupError, quote, suggest
from headrace.core.hub import fetch_text_files
from headrace.core.intents import IntentTable, Route
from headrace.core.names import CLASSIFIER, ENSEMBLE
from headrace.core.text.codec import TextCodec
from headrace.scheduler.fleet import Fleet


@dataclass(frozen=True, slots=True)
class Codecs:
    by_model: Mapping[str, TextCodec] = field(default_factory=dict)
    for_any_model: TextCodec | None = None
    """From --tokenizer: for every token-id model that the replicas turn out to hold."""

    @classmethod
    def load(cls, config: Config, tokenizer: str | None = None) -> Self:
        by_model = {
            name: TextCodec(fetch_text_files(llm), llm.context_limit)
            for name, llm in config.models.items()
        }
        for name, intent in config.intents.items():
            if by_model[intent.model].chat is None:
                raise SetupError(
                    f"intents.{name} needs a chat template, and the model {intent.model} has none; "
                    "use an instruction-tuned model"
                )
        shared = TextCodec(fetch_text_files(Checkpoint(source=tokenizer))) if tokenizer else None
        return cls(by_model, shared)


class Catalog:
    def __init__(self, config: Config, codecs: Codecs, fleet: Fleet) -> None:
        self._codecs = codecs
        self._fleet = fleet
        self._intents = IntentTable(config.intents, config.default_intent or "")
        self._routed = {*config.intents, ENSEMBLE} if config.intents else set()
        self.encoders = {*config.embedders, *([CLASSIFIER] if config.classifies else [])}
        """Our own embedders and classifier, whose contract the gateway checks."""

    def __contains__(self, name: str) -> bool:
        return name in self._routed or name in self._fleet.directory.hosts

    def names(self) -> list[str]:
        return sorted(self._routed | self._fleet.directory.hosts.keys())

    def require(self, name: str) -> None:
        if name in self:
            return
        if not any(replica.up for replica in self._fleet.replicas.values()) and not self.names():
            raise RequestError(Code.UNAVAILABLE, "no replica is up yet")
        hint = suggest(name, self.names())
        raise RequestError(Code.NOT_FOUND, f"unknown model {quote(name)}; {hint}")

    def is_routed(self, name: str) -> bool:
        """An intent or the ensemble: a name that exists only in the gateway."""
        return name in self._routed

    def takes_text(self, name: str) -> bool:
        if name in self._routed or name in self._codecs.by_model:
            return True
        hosts = self._fleet.directory.hosts.get(name)
        return bool(self._codecs.for_any_model and hosts and hosts[0].takes_tokens)

    def codec(self, model: str) -> TextCodec:
        codec = self._codecs.by_model.get(model, self._codecs.for_any_model)
        assert codec, "only a name that takes text has a codec"
        return codec

    def route(self, name: str) -> Route:
        """Where a name leads without classifying. The ensemble leads to the default intent."""
        return self._intents.route(name) if name in self._routed else Route(name)

    def route_intent(self, intent: str | None) -> Route:
        return self._intents.route(intent)

    def is_ready(self, name: str) -> bool:
        return bool(self._fleet.directory.hosts.get(self.route(name).model))

    @property
    def can_serve(self) -> bool:
        """One model down must not take a gateway, and all its other models, out of service."""
        return any(self._fleet.directory.hosts.values())
