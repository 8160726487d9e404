"""How a model is quantized, judged and run."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from headrace.core.config.sections import Section, Share, Text, WrongKey

Runtime = Literal["torch", "tensorrt-llm", "tensorrt-llm-api"]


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

    dtype: Literal["float32", "bfloat16", "float16", "float8"] | None = None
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
    kernels: bool | None = None
    guided_decoding: bool = True

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def needs_build(self) -> bool:
        return self.runtime != "torch" or self.quantization is not None

    @model_validator(mode="after")
    def _runtime_can_do_it(self) -> Self:
        if self.runtime == "torch" and self.ranks > 1:
            problem = "torch has no parallelism; use tensorrt-llm or tensorrt-llm-api"
            raise WrongKey("runtime", problem=problem)
        for key in ("dtype", "kernels"):
            if self.runtime != "torch" and getattr(self, key) is not None:
                raise WrongKey(key, problem="only the torch runtime takes it; remove it")
        if self.runtime != "tensorrt-llm" and not self.guided_decoding:
            problem = "only the tensorrt-llm runtime gains by turning it off; remove it"
            raise WrongKey("guided_decoding", problem=problem)
        if self.dtype == "float8" and self.quantization:
            raise WrongKey("dtype", problem="`quantization` gives FP8 already; remove one of them")
        return self


class Gate(Section):
    """What a build must score, alone and beside its source and what is live.

    docs/quality.md has the measurements.
    """

    texts: Text | None = None
    grammar: Text | None = None
    intent: Text | None = None
    max_perplexity_ratio: PositiveFloat = 1.06
    max_kl: PositiveFloat = 0.06
    min_agreement: Share = 0.82
    max_gleu_drop: float = 3.0
    max_loss_ratio: PositiveFloat = 1.15
    max_perplexity: PositiveFloat = 60
    min_accuracy: Share = 0.25
    min_gleu_ratio: NonNegativeFloat = 0.25

    @model_validator(mode="after")
    def _intent_has_a_set(self) -> Self:
        if self.intent and not self.grammar:
            raise WrongKey("intent", problem="it gives the prompt for `grammar`; add that too")
        return self
