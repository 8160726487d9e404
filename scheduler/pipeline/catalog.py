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
from headrace.scheduler.access.gate import Grant
from headrace.scheduler.fleet.fleet import Fleet


@dataclass(frozen=True, slots=True)
class Codecs:
    by_model: Mapping[str, TextCodec] = field(default_factory=dict)
    for_any_model: TextCodec | None = None
    """From --tokenizer: for every token-id model that the replicas turn out to hold."""
    sources: tuple[Config, str | None] = field(default_factory=lambda: (Config(), None))
    """With which another process can load the same."""

    @classmethod
    def load(cls, config: Config, tokenizer: str | None = None) -> Self:
        by_model = {
            name: TextCodec(fetch_text_files(llm), llm.context_limit)
            for name, llm in config.models.items()
            if not llm.is_openai
        }
        for name, intent in config.intents.items():
            if intent.model in by_model and by_model[intent.model].chat is None:
                raise SetupError(
                    f"intents.{name} needs a chat template, and the model {intent.model} has none; "
                    "use an instruction-tuned model"
                )
        shared = TextCodec(fetch_text_files(Checkpoint(source=tokenizer))) if tokenizer else None
        return cls(by_model, shared, (config, tokenizer))


class Catalog:
    def __init__(self, config: Config, codecs: Codecs, fleet: Fleet) -> None:
        self._codecs = codecs
        self._fleet = fleet
        self._llms = config.models.keys()
        self._pooled = {name: model.is_openai for name, model in config.pooled.items()}
        self._intents = IntentTable(config.intents, config.default_intent or "")
        self._routed = {*config.intents, ENSEMBLE} if config.intents else set()
        self.encoders = {*config.embedders, *([CLASSIFIER] if config.classifies else [])}
        """Our own embedders and classifier, whose contract the gateway checks."""

    def __contains__(self, name: str) -> bool:
        return name in self._routed or name in self._fleet.directory.hosts

    def names(self, grant: Grant | None = None) -> list[str]:
        known = self._routed | self._fleet.directory.hosts.keys()
        return sorted(name for name in known if grant is None or grant.allows(name))

    def require(self, name: str, grant: Grant | None = None) -> None:
        """A name that a key may not use is refused alike whether or not it exists."""
        if grant and not grant.allows(name):
            raise RequestError(Code.PERMISSION_DENIED, f"this key may not use {quote(name)}")
        if name in self:
            return
        if not any(replica.up for replica in self._fleet.replicas.values()) and not self.names():
            raise RequestError(Code.UNAVAILABLE, "no replica is up yet")
        hint = suggest(name, self.names(grant))
        raise RequestError(Code.NOT_FOUND, f"unknown model {quote(name)}; {hint}")

    def is_routed(self, name: str) -> bool:
        """An intent or the ensemble: a name that exists only in the gateway."""
        return name in self._routed

    def takes_text(self, name: str) -> bool:
        if name in self._routed or name in self._llms:
            return True
        hosts = self._fleet.directory.hosts.get(name)
        if not hosts or name in self.encoders:
            return False
        return hosts[0].speaks_openai or bool(self._codecs.for_any_model and hosts[0].takes_tokens)

    def is_openai(self, name: str) -> bool:
        """Whether only OpenAI-compatible servers serve it."""
        if name in self._pooled:
            return self._pooled[name]
        hosts = self._fleet.directory.hosts.get(name)
        return bool(hosts and hosts[0].speaks_openai)

    def is_decoupled(self, name: str) -> bool:
        hosts = self._fleet.directory.hosts.get(name)
        return not hosts or hosts[0].streams

    def codec(self, model: str) -> TextCodec | None:
        if model in self._llms or self.is_openai(model):
            return self._codecs.by_model.get(model)
        return self._codecs.for_any_model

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
