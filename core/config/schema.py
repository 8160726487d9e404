"""Every key of the config file. docs/configuration.md explains them."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from headrace.core.addresses import ReplicaAddress
from headrace.core.config.gateway import GatewaySettings
from headrace.core.config.hybrid import ControlSettings, Price, Probes, Spill
from headrace.core.config.sections import (
    Name,
    Objectives,
    Section,
    Share,
    Text,
    WrongKey,
    check_url,
)
from headrace.core.errors import suggest
from headrace.core.names import (
    CLASSIFIER,
    RESERVED_NAMES,
    Priority,
)

Runtime = Literal["torch", "tensorrt-llm", "tensorrt-llm-api"]


def _check_address(text: str) -> str:
    ReplicaAddress.parse(text)
    return text


class Quantization(Section):
    recipe: Literal["per-channel", "per-tensor"] = "per-channel"
    calibration: Text | None = None
    attention: bool = True
    kv_cache: bool = False
    keep: list[Text] = []

    @model_validator(mode="after")
    def _static_scales_have_text(self) -> Self:
        if self.recipe == "per-tensor" and not self.calibration:
            problem = "the per-tensor recipe needs a file of texts like those you will serve"
            raise WrongKey("calibration", problem=problem)
        return self


class EngineLimits(Section):
    """A runtime chooses those left unset to suit its device."""

    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    max_batch_size: PositiveInt = 256
    max_batch_tokens: PositiveInt | None = None
    max_queue_size: PositiveInt = 4096
    kv_cache_tokens: Annotated[int, Field(ge=16)] | None = None
    prefix_reuse: bool = True


class EngineSettings(EngineLimits):
    runtime: Runtime = "torch"
    quantization: Quantization | None = None
    tensor_parallel: PositiveInt = 1
    pipeline_parallel: PositiveInt = 1
    speculation: bool = False

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def needs_build(self) -> bool:
        return self.runtime != "torch" or self.quantization is not None

    @model_validator(mode="after")
    def _runtime_can_do_it(self) -> Self:
        if self.runtime == "torch" and (self.ranks > 1 or self.speculation):
            problem = (
                "torch has no parallelism or speculation; use tensorrt-llm or tensorrt-llm-api"
            )
            raise WrongKey("runtime", problem=problem)
        if self.runtime != "torch" and self.dtype:
            raise WrongKey("dtype", problem="only the torch runtime takes it; remove it")
        return self


class Gate(Section):
    """What a quantized model must keep of its original. docs/quality.md has the measurements."""

    texts: Text | None = None
    grammar: Text | None = None
    max_perplexity_ratio: PositiveFloat = 1.06
    max_kl: PositiveFloat = 0.06
    min_agreement: Share = 0.82
    max_gleu_drop: float = 3.0
    max_perplexity: PositiveFloat = 60
    min_accuracy: Share = 0.25

    @classmethod
    def limits(cls) -> list[str]:
        return [key for key in cls.model_fields if key.startswith(("max_", "min_"))]


class OpenAiServer(Section):
    url: Text
    model: Text | None = None
    key_env: Text | None = None
    key_file: Text | None = None

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if not check_url(self.url):
            raise WrongKey("url", problem="it must be like https://HOST/v1, with no key in it")
        if self.key_env and self.key_file:
            raise WrongKey("key_file", problem="give either key_env or key_file")
        return self


class ClientTls(Section):
    ca: Text | None = None
    certificate: Text | None = None
    private_key: Text | None = None

    @model_validator(mode="after")
    def _has_a_whole_pair(self) -> Self:
        if bool(self.certificate) != bool(self.private_key):
            raise ValueError("give both certificate and private_key, or neither")
        return self


class Pool(Section):
    """Interchangeable replicas: started here, or already running."""

    replicas: PositiveInt | None = None
    triton: list[Annotated[str, AfterValidator(_check_address)]] = []
    openai: OpenAiServer | None = None
    tls: ClientTls | None = None
    model_name: Text | None = None
    build: bool = False
    engine: EngineSettings | None = None
    gpu_memory_gb: PositiveFloat = 80
    weight: NonNegativeFloat | None = None
    outside: bool | None = None
    allow_rollout: bool = False
    spill: Spill | None = None
    price: Price | None = None

    @property
    def is_outside(self) -> bool:
        """Whether text that is sent to it leaves the operator's hands."""
        return bool(self.openai) if self.outside is None else self.outside

    @property
    def is_reserve(self) -> bool:
        return self.allow_rollout or self.spill is not None

    @property
    def takes_rollouts(self) -> bool:
        serves = not self.is_reserve if self.weight is None else self.weight > 0
        return serves or self.allow_rollout or not self.is_outside

    @property
    def is_built(self) -> bool:
        """Whether its repository is ours."""
        return bool(self.replicas or (self.build and self.triton))

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if sum(map(bool, (self.replicas, self.triton, self.openai))) != 1:
            raise ValueError("give one of `replicas: N`, `triton: [HOST:PORT, ...]` and `openai:`")
        if self.tls and self.replicas:
            raise WrongKey("tls", problem="local replicas listen only on loopback; remove it")
        if self.model_name and (self.is_built or self.openai):
            problem = "only a `triton` pool that Headrace does not build takes it; remove it"
            raise WrongKey("model_name", problem=problem)
        return self

    @model_validator(mode="after")
    def _spill_has_a_cap(self) -> Self:
        by_token = self.price and self.price.is_by_token
        if self.spill and self.spill.max_usd_per_hour and not by_token:
            raise WrongKey("price", problem="a cap on spill needs the prices of its tokens")
        may_cost = by_token or (self.is_outside and not self.price)
        if self.spill and not self.spill.max_usd_per_hour and may_cost:
            raise WrongKey("spill", problem="give it a max_usd_per_hour, and the pool a price")
        return self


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
        return {
            name: float(not pool.is_reserve) if pool.weight is None else pool.weight
            for name, pool in self.pools.items()
        }

    @model_validator(mode="after")
    def _traffic_has_a_place(self) -> Self:
        if not any(self.weights.values()):
            raise WrongKey("pools", problem="none would get any traffic; give one a weight")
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
            return {"source": "(none)"} | given if all(kinds) else given
        return given


class Llm(Pooled):
    context_tokens: Annotated[int, Field(ge=2)] | None = None
    slo: Objectives | None = None
    engine: EngineSettings = EngineSettings()
    gate: Gate = Gate()
    probes: Probes | None = None

    def in_pool(self, pool: str) -> Self:
        return self.model_copy(update={"engine": self.pools[pool].engine or self.engine})

    @property
    def context_limit(self) -> int | None:
        """The most that the config lets one sequence hold. The model may allow less."""
        caches = (self.in_pool(pool).engine.kv_cache_tokens for pool in self.pools)
        return min((limit for limit in (self.context_tokens, *caches) if limit), default=None)


class Encoder(Checkpoint):
    file: Text = "onnx/model.onnx"
    pooling: Literal["mean", "first"] = "mean"

    @property
    def identity(self) -> str:
        """A head that was trained on one encoder is noise on another. A folder may move."""
        return f"{self.source.rpartition('/')[2]} with {self.pooling} pooling"


class Embedder(Encoder, Pooled):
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
    priority: Priority = "interactive"
    slo: Objectives | None = None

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
    models: dict[Name, Llm] = {}
    embedders: dict[Name, Embedder] = {}
    intents: dict[Name, Intent] = {}
    classifier: Classifier = Classifier()
    gateway: GatewaySettings = GatewaySettings()
    control: ControlSettings = ControlSettings()

    @property
    def pooled(self) -> dict[str, Pooled]:
        return {**self.models, **self.embedders}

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

    def llms_in(self, pool: str) -> dict[str, Llm]:
        return {name: llm.in_pool(pool) for name, llm in self.models.items() if _holds(pool, llm)}

    def encoders_in(self, pool: str) -> dict[str, Encoder]:
        found: dict[str, Encoder] = {n: e for n, e in self.embedders.items() if _holds(pool, e)}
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
        for section in ("models", "embedders", "intents"):
            for name in getattr(self, section):
                if name in owners:
                    problem = f"the name is already used by {owners[name]}; choose another"
                    raise WrongKey(section, name, problem=problem)
                owners[name] = f"{section}.{name}"
        return self

    @model_validator(mode="after")
    def _pools_of_one_name_are_one_pool(self) -> Self:
        first: dict[str, Pool] = {}
        for name, model in self.pooled.items():
            for key, pool in model.pools.items():
                if pool.is_built and first.setdefault(key, pool).replicas != pool.replicas:
                    section = "models" if name in self.models else "embedders"
                    problem = "pools of one name share their replicas; give one count, or rename it"
                    raise WrongKey(section, name, "pools", key, problem=problem)
        return self

    @model_validator(mode="after")
    def _references_resolve(self) -> Self:
        for name, intent in self.intents.items():
            if intent.model not in self.models:
                problem = f"no LLM is named {intent.model!r}; {suggest(intent.model, self.models)}"
                raise WrongKey("intents", name, "model", problem=problem)
        for name, llm in self.models.items():
            own = [key for key, intent in self.intents.items() if intent.model == name]
            if llm.probes and (asked := llm.probes.intent) and asked not in own:
                problem = f"this model has no intent named {asked!r}; {suggest(asked, own)}"
                raise WrongKey("models", name, "probes", "intent", problem=problem)
        default = self.classifier.default_intent
        if default and default not in self.intents:
            problem = f"no intent is named {default!r}; {suggest(default, self.intents)}"
            raise WrongKey("classifier", "default_intent", problem=problem)
        if (pool := self.classifier.pool) and pool not in self.built_pools:
            problem = f"no pool is named {pool!r}; {suggest(pool, self.built_pools)}"
            raise WrongKey("classifier", "pool", problem=problem)
        return self
