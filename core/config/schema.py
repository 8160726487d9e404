"""Every key of the config file. docs/configuration.md explains them."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from headrace.core.addresses import ReplicaAddress
from headrace.core.errors import suggest
from headrace.core.names import DEFAULT_POLICY, RESERVED_NAMES, PolicyName, check_name

Name = Annotated[str, AfterValidator(check_name)]
Text = Annotated[str, Field(min_length=1)]
Port = Annotated[int, Field(ge=0, le=65535)]


class WrongKey(ValueError):
    """A problem that a section's validator found at a key inside that section."""

    def __init__(self, *path: str, problem: str) -> None:
        super().__init__(problem)
        self.path = path


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, given: Any) -> Any:
        if given is None:  # a heading with nothing under it
            return {}
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                hint = suggest(str(key), cls.model_fields)
                raise WrongKey(str(key), problem=f"unknown key; {hint}")
        return given


class Objectives(Section):
    ttft_ms: PositiveFloat | None = None
    tpot_ms: PositiveFloat | None = None
    total_ms: PositiveFloat | None = None


def _check_address(text: str) -> str:
    ReplicaAddress.parse(text)
    return text


class Pool(Section):
    """Interchangeable replicas: started here, or already running."""

    replicas: PositiveInt | None = None
    triton: list[Annotated[str, AfterValidator(_check_address)]] = []
    model_name: Text | None = None

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if bool(self.replicas) == bool(self.triton):
            raise ValueError("give either `replicas: N` or `triton: [HOST:PORT, ...]`")
        if self.model_name and not self.triton:
            raise WrongKey("model_name", problem="only a `triton` pool takes it; remove it")
        return self


class Checkpoint(Section):
    source: Text
    revision: Text | None = None


class Pooled(Checkpoint):
    pools: Annotated[dict[Name, Pool], Field(min_length=1)] = {"local": Pool(replicas=1)}


class EngineSettings(Section):
    """The built-in engine's limits. It chooses those left unset to suit its device."""

    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    max_batch_size: PositiveInt = 256
    max_batch_tokens: PositiveInt | None = None
    max_queue_size: PositiveInt = 4096
    kv_cache_tokens: Annotated[int, Field(ge=16)] | None = None
    prefix_reuse: bool = True


class Llm(Pooled):
    context_tokens: Annotated[int, Field(ge=2)] | None = None
    slo: Objectives | None = None
    engine: EngineSettings = EngineSettings()

    @property
    def context_limit(self) -> int | None:
        """The most that the config lets one sequence hold. The model may allow less."""
        limits = (self.context_tokens, self.engine.kv_cache_tokens)
        return min((limit for limit in limits if limit), default=None)


class Encoder(Checkpoint):
    file: Text = "onnx/model.onnx"
    pooling: Literal["mean", "first"] = "mean"


class Embedder(Encoder, Pooled):
    pass


class Classifier(Encoder):
    source: Text = "Xenova/all-MiniLM-L6-v2"
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5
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
    slo: Objectives | None = None

    @model_validator(mode="after")
    def _template_holds_the_text(self) -> Self:
        if "{text}" not in self.template:
            raise WrongKey("template", problem="add {text} where the client's text goes")
        return self


class GatewaySettings(Section):
    host: Text = "127.0.0.1"
    http_port: Port = 8000
    grpc_port: Port = 8001
    metrics_port: Port = 8002
    policy: PolicyName = DEFAULT_POLICY
    slo: Objectives | None = None
    request_timeout_s: PositiveFloat = 600
    scrape_interval_s: Annotated[float, Field(ge=0.01)] = 0.5
    max_message_mb: Annotated[int, Field(ge=1, le=2047)] = 64
    max_requests_per_stream: PositiveInt = 1024


class Config(Section):
    version: Literal[1] = 1
    models: dict[Name, Llm] = {}
    embedders: dict[Name, Embedder] = {}
    intents: dict[Name, Intent] = {}
    classifier: Classifier = Classifier()
    gateway: GatewaySettings = GatewaySettings()

    @property
    def pooled(self) -> dict[str, Pooled]:
        return {**self.models, **self.embedders}

    @property
    def examples(self) -> dict[str, list[str]]:
        """What the classifier learns from: nothing, unless there are intents to tell apart."""
        found = {name: intent.examples for name, intent in self.intents.items() if intent.examples}
        return found if len(found) > 1 else {}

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
    def _references_resolve(self) -> Self:
        for name, intent in self.intents.items():
            if intent.model not in self.models:
                problem = f"no LLM is named {intent.model!r}; {suggest(intent.model, self.models)}"
                raise WrongKey("intents", name, "model", problem=problem)
        default = self.classifier.default_intent
        if default and default not in self.intents:
            problem = f"no intent is named {default!r}; {suggest(default, self.intents)}"
            raise WrongKey("classifier", "default_intent", problem=problem)
        return self
