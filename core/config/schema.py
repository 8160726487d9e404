"""Every key of the config file. docs/configuration.md explains them."""

import itertools
import json
import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from headrace.core.config.engines import EngineSettings, Gate
from headrace.core.config.gateway import GatewaySettings
from headrace.core.config.hybrid import ControlSettings, Price, Probes
from headrace.core.config.pools import CHECKPOINT_KEYS, ContextTokens, Pool
from headrace.core.config.sections import (
    ModelName,
    Name,
    Objectives,
    Section,
    Share,
    Text,
    WrongKey,
)
from headrace.core.config.texts import TextSettings
from headrace.core.errors import InvalidRequest, suggest
from headrace.core.guides.grammars import check_guide
from headrace.core.names import (
    CLASSIFIER,
    RESERVED_NAMES,
    Priority,
    flat_name,
)
from headrace.core.requests import Guide

NO_SOURCE = "(none)"
ONNX_FILE = "onnx/model.onnx"

_POOLED_SECTIONS = ("models", "embedders", "rerankers")
_LABEL = re.compile(r"[a-z0-9]([a-z0-9-]{0,22}[a-z0-9])?")


class Checkpoint(Section):
    source: Text
    revision: Text | None = None


class Pooled(Checkpoint):
    pools: Annotated[dict[Name, Pool], Field(min_length=1)] = {"local": Pool(replicas=1)}

    @property
    def is_openai(self) -> bool:
        """Whether only OpenAI-compatible servers serve it, which need no tokenizer of ours."""
        return all(pool.openai for pool in self.pools.values())

    @property
    def weights(self) -> dict[str, float]:
        """A reserve, or another checkpoint, gets no traffic unless it is given a weight."""
        return {
            name: float(not (pool.is_reserve or self.has_own_checkpoint(name)))
            if pool.weight is None
            else pool.weight
            for name, pool in self.pools.items()
        }

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(source=self.source, revision=self.revision)

    def checkpoint_in(self, pool: str) -> Checkpoint:
        """The model's `revision` is one of its own source, so another source does not take it."""
        own = self.pools[pool]
        source = own.source or self.source
        revision = own.revision or (self.revision if source == self.source else None)
        return Checkpoint(source=source, revision=revision)

    def has_own_checkpoint(self, pool: str) -> bool:
        return self.checkpoint_in(pool) != self.checkpoint

    @model_validator(mode="after")
    def _traffic_has_a_place(self) -> Self:
        if not any(self.weights.values()):
            problem = "none would get any traffic; give one a weight"
            if any(map(self.has_own_checkpoint, self.pools)):
                problem += ", or make its `source` and `revision` the model's"
            raise WrongKey("pools", problem=problem)
        for name, pool in self.pools.items():
            unsaid = pool.is_outside and pool.weight is None and not pool.is_reserve
            if unsaid and not all(each.is_outside for each in self.pools.values()):
                problem = (
                    "say how much of the clients' text may go to it, with `weight`, `spill` or "
                    "`allow_rollout`; or, if it is your own, `outside: false`"
                )
                raise WrongKey("pools", name, problem=problem)
        return self

    @model_validator(mode="before")
    @classmethod
    def _openai_pools_need_no_source(cls, given: Any) -> Any:
        pools = given.get("pools") if isinstance(given, dict) else None
        if isinstance(pools, dict) and pools:
            kinds = (isinstance(each, dict) and "openai" in each for each in pools.values())
            return {"source": NO_SOURCE} | given if all(kinds) else given
        return given


def _as_checkpoint(given: Any) -> Any:
    return {"source": given} if isinstance(given, str) else given


class Llm(Pooled, TextSettings):
    adapters: dict[ModelName, Annotated[Checkpoint, BeforeValidator(_as_checkpoint)]] = {}
    context_tokens: ContextTokens | None = None
    slo: Objectives | None = None
    engine: EngineSettings = EngineSettings()
    gate: Gate = Gate()
    probes: Probes | None = None

    def in_pool(self, pool: str) -> Self:
        """The model as this pool serves it. Its `pools` are those of the same checkpoint."""
        own = self.pools[pool]
        return self.of_checkpoint(self.checkpoint_in(pool)).model_copy(
            update={
                "engine": own.engine or self.engine,
                "context_tokens": own.context_tokens or self.context_tokens,
            }
        )

    def of_checkpoint(self, checkpoint: Checkpoint) -> Self:
        """The model with that source and revision, and only the pools that serve them."""
        pools = {
            key: each for key, each in self.pools.items() if self.checkpoint_in(key) == checkpoint
        }
        return self.model_copy(update={**checkpoint.model_dump(), "pools": pools})

    @property
    def context_limit(self) -> int | None:
        """The most that the config lets one sequence hold in any pool. The model may allow less."""
        served = map(self.in_pool, self.pools)
        limits = (n for llm in served for n in (llm.context_tokens, llm.engine.kv_cache_tokens))
        return min(filter(None, limits), default=None)

    @model_validator(mode="after")
    def _text_settings_have_a_template_of_ours(self) -> Self:
        for key, field in TextSettings.model_fields.items():
            if self.is_openai and getattr(self, key) != field.default:
                problem = "an OpenAI server reads the model's files itself; set this on the server"
                raise WrongKey(key, problem=problem)
        vendors = [name for name, pool in self.pools.items() if pool.is_vendor]
        if self.template_variables and vendors:
            problem = (
                f"the pool {vendors[0]} is a vendor, whose template is its own; remove the "
                "variables, or give the pool `outside: false` if it is your server"
            )
            raise WrongKey("template_variables", problem=problem)
        return self

    @model_validator(mode="after")
    def _checkpoints_have_their_own_servers(self) -> Self:
        """The gateway knows a replica as a member of one of each model's pools."""
        for one, other in itertools.combinations(self.pools, 2):
            shared = self.pools[one].servers & self.pools[other].servers
            if shared and self.checkpoint_in(one) != self.checkpoint_in(other):
                problem = (
                    f"{min(shared)} is also in the pool {one}, which has another checkpoint; "
                    "give each its own servers"
                )
                raise WrongKey("pools", other, problem=problem)
        return self


class OnnxModel(Checkpoint):
    file: Text = ONNX_FILE


class Encoder(OnnxModel):
    pooling: Literal["mean", "first", "last", "max"] | None = None
    """By default, as its files say."""

    def identity(self, *, as_published: bool) -> str:
        """A head that was trained on one encoder is noise on another. A folder may move."""
        pooling = self.pooling or ("its own" if as_published else "mean")
        return f"{self.source.rpartition('/')[2]} with {pooling} pooling"


class EmbeddingModel(Encoder):
    normalize: bool | None = None
    truncate: bool = False


class CrossEncoder(OnnxModel):
    truncate: bool = True


class _PooledEncoder(Pooled):
    @model_validator(mode="before")
    @classmethod
    def _has_one_checkpoint(cls, given: Any) -> Any:
        pools = given.get("pools") if isinstance(given, dict) else None
        for name, pool in pools.items() if isinstance(pools, dict) else ():
            for key in CHECKPOINT_KEYS:
                if isinstance(pool, dict) and key in pool:
                    problem = (
                        "only an LLM's pool takes it, since two checkpoints' embeddings or scores "
                        f"cannot be compared; add another {cls.__name__.lower()}"
                    )
                    raise WrongKey("pools", name, key, problem=problem)
        return given

    @model_validator(mode="after")
    def _settings_reach_a_replica(self) -> Self:
        if not any(pool.is_built for pool in self.pools.values()):
            for key in sorted(self.model_fields_set & {"normalize", "truncate"}):
                problem = "it is written into a repository, and none of the pools is built here"
                raise WrongKey(key, problem=problem)
        return self


class Embedder(EmbeddingModel, _PooledEncoder):
    pass


class Reranker(CrossEncoder, _PooledEncoder):
    pass


class Classifier(Encoder):
    source: Text = "Xenova/all-MiniLM-L6-v2"
    head: Text | None = None
    pool: Name | None = None
    threshold: Share | None = None
    default_intent: Text | None = None
    timeout_ms: PositiveFloat = 2000


class Shot(Section):
    user: Text
    assistant: Text


class Intent(Section):
    model: Text
    prompt: Text | None = None
    template: Text = "{text}"
    shots: list[Shot] = []
    examples: list[Text] = []
    max_tokens: PositiveInt | None = None
    json_schema: dict[str, JsonValue] | None = None
    reasoning: bool | None = None
    priority: Priority = "interactive"
    slo: Objectives | None = None

    @cached_property
    def guide(self) -> Guide | None:
        if self.json_schema is None:
            return None
        return Guide("json_schema", json.dumps(self.json_schema, ensure_ascii=False))

    @model_validator(mode="after")
    def _schema_can_be_enforced(self) -> Self:
        try:
            if self.guide:
                check_guide(self.guide)
        except InvalidRequest as refusal:
            raise WrongKey("json_schema", problem=str(refusal)) from None
        return self

    @model_validator(mode="after")
    def _template_holds_the_text(self) -> Self:
        if "{text}" not in self.template:
            raise WrongKey("template", problem="add {text} where the client's text goes")
        return self


def _holds(pool: str, model: Pooled) -> bool:
    return pool in model.pools and model.pools[pool].is_built


class Config(Section):
    version: Literal[1] = 1
    store: Text | None = None
    models: dict[ModelName, Llm] = {}
    embedders: dict[ModelName, Embedder] = {}
    rerankers: dict[ModelName, Reranker] = {}
    intents: dict[ModelName, Intent] = {}
    classifier: Classifier = Classifier()
    gateway: GatewaySettings = GatewaySettings()
    control: ControlSettings = ControlSettings()

    @property
    def pooled(self) -> dict[str, Pooled]:
        return {**self.models, **self.embedders, **self.rerankers}

    @property
    def adapter_bases(self) -> dict[str, str]:
        """The model of each adapter."""
        return {adapter: name for name, llm in self.models.items() for adapter in llm.adapters}

    def intents_of(self, model: str) -> dict[str, Intent]:
        """Those that it answers, by itself or with an adapter."""
        names = {model, *self.models[model].adapters}
        return {key: each for key, each in self.intents.items() if each.model in names}

    @property
    def examples(self) -> dict[str, list[str]]:
        return {name: intent.examples for name, intent in self.intents.items() if intent.examples}

    @property
    def classifies(self) -> bool:
        """Whether there are intents to tell apart."""
        return len(self.examples) > 1 or bool(self.classifier.head and self.intents)

    @property
    def built_pools(self) -> list[str]:
        """Each is one repository: that of all the models that have a pool of its name."""
        pools = (each for model in self.pooled.values() for each in model.pools.items())
        return list(dict.fromkeys(name for name, pool in pools if pool.is_built))

    @property
    def local_pools(self) -> dict[str, int]:
        """How many replicas of each are started on this machine."""
        pools = (each for model in self.pooled.values() for each in model.pools.items())
        return {name: pool.replicas for name, pool in pools if pool.replicas}

    @property
    def scaled_pools(self) -> dict[str, Pool]:
        return {
            self.scaling_key(name, key): pool
            for name, model in self.pooled.items()
            for key, pool in model.pools.items()
            if pool.autoscale
        }

    def price(self, model: str, pool: str) -> Price | None:
        """Usage can outlive the model or the pool that it names."""
        found = self.pooled[model].pools.get(pool) if model in self.pooled else None
        return found.price if found else None

    def scaling_key(self, model: str, pool: str) -> str:
        """The same for all the models that share those replicas."""
        place = self.pooled[model].pools[pool].kubernetes
        if place and place.service:
            return "/".join(filter(None, (place.namespace, place.deployment or place.service)))
        return pool if self.pooled[model].pools[pool].is_built else f"{model}/{pool}"

    def llms_in(self, pool: str) -> dict[str, Llm]:
        return {name: llm.in_pool(pool) for name, llm in self.models.items() if _holds(pool, llm)}

    def encoders_in(self, pool: str) -> dict[str, OnnxModel]:
        pooled: dict[str, Embedder | Reranker] = {**self.embedders, **self.rerankers}
        found: dict[str, OnnxModel] = {n: e for n, e in pooled.items() if _holds(pool, e)}
        if self.classifies and self.classifier.pool in (None, pool):
            found[CLASSIFIER] = self.classifier
        return found

    @property
    def default_intent(self) -> str | None:
        implied = "chat" if "chat" in self.intents else next(iter(self.intents), None)
        return self.classifier.default_intent or implied

    def objectives(self, model: str, intent: Intent | None = None) -> Objectives | None:
        """The intent's, or else the model's, or else the gateway's."""
        llm = self.models.get(model)
        return (intent.slo if intent else None) or (llm.slo if llm else None) or self.gateway.slo

    @model_validator(mode="after")
    def _names_are_distinct(self) -> Self:
        owners = dict.fromkeys(RESERVED_NAMES, "Headrace itself")
        for section in (*_POOLED_SECTIONS, "intents"):
            for name in getattr(self, section):
                if owner := owners.get(flat_name(name)):
                    problem = f"the name is already used by {owner}; choose another"
                    raise WrongKey(section, name, problem=problem)
                owners[flat_name(name)] = f"{section}.{name}"
        for model, llm in self.models.items():
            for name in llm.adapters:
                if owner := owners.get(flat_name(name)):
                    problem = f"the name is already used by {owner}; choose another"
                    raise WrongKey("models", model, "adapters", name, problem=problem)
                owners[flat_name(name)] = f"models.{model}.adapters.{name}"
        return self

    @model_validator(mode="after")
    def _pools_of_one_name_are_one_pool(self) -> Self:
        first: dict[str, Pool] = {}
        for name, model in self.pooled.items():
            for key, pool in model.pools.items():
                section = next(each for each in _POOLED_SECTIONS if name in getattr(self, each))
                where = (section, name, "pools", key)
                if pool.is_built and first.setdefault(key, pool).shape != pool.shape:
                    problem = (
                        "pools of one name share their replicas; give them the same count, "
                        "`kubernetes` and `autoscale` (but for its concurrency), or rename one"
                    )
                    raise WrongKey(*where, problem=problem)
                if pool.kubernetes and pool.is_built and not _LABEL.fullmatch(key):
                    problem = "Kubernetes needs a name of up to 24 small letters, digits and dashes"
                    raise WrongKey(*where, problem=problem)
                if pool.replicas and pool.autoscale and self.control.url:
                    problem = "local replicas are scaled only by `serve`; remove control.url"
                    raise WrongKey(*where, "autoscale", problem=problem)
        return self

    @model_validator(mode="after")
    def _references_resolve(self) -> Self:
        llms = self.models.keys() | self.adapter_bases
        for name, intent in self.intents.items():
            if intent.model not in llms:
                problem = f"no LLM is named {intent.model!r}; {suggest(intent.model, llms)}"
                raise WrongKey("intents", name, "model", problem=problem)
        for name, llm in self.models.items():
            own = [key for key, intent in self.intents.items() if intent.model == name]
            if llm.probes and (asked := llm.probes.intent) and asked not in own:
                problem = f"this model has no intent named {asked!r}; {suggest(asked, own)}"
                raise WrongKey("models", name, "probes", "intent", problem=problem)
            others = self.models.keys() - {name}
            if llm.probes and (judge := llm.probes.judge) and judge not in others:
                problem = f"it must name another of the models; {suggest(judge, others)}"
                raise WrongKey("models", name, "probes", "judge", problem=problem)
        default = self.classifier.default_intent
        if default and default not in self.intents:
            problem = f"no intent is named {default!r}; {suggest(default, self.intents)}"
            raise WrongKey("classifier", "default_intent", problem=problem)
        if (pool := self.classifier.pool) and pool not in self.built_pools:
            problem = f"no pool is named {pool!r}; {suggest(pool, self.built_pools)}"
            raise WrongKey("classifier", "pool", problem=problem)
        return self
