"""The contracts of Triton's LLMs that take text: NVIDIA's stock models, and the vLLM backend.

Each has its own names for the same settings. A setting that a model has no input for is
refused by name.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from headrace.core.contracts import text
from headrace.core.contracts.model_config import ModelConfig, wire_datatype
from headrace.core.contracts.samplers import BUILT_IN, Sampler
from headrace.core.contracts.shared import GUIDE_INPUTS, PENALTIES
from headrace.core.contracts.tensors import Tensor
from headrace.core.errors import InvalidRequest
from headrace.core.requests import TextRequest, TokenRequest

Kind = Literal["ensemble", "llm api", "vllm"]

_MARKS: dict[str, Kind] = {
    "sampling_parameters": "vllm",
    "sampling_param_max_tokens": "llm api",
    "max_tokens": "ensemble",  # and tensorrt_llm_bls
}
_ALWAYS_SENT = {"text_input", *_MARKS}
_WISHES = ("return_finish_reason", "return_num_output_tokens")
_READ_OUTPUTS = ("text_output", "finish_reason", "num_output_tokens")
_ONLY_WITH_TOKEN_IDS = frozenset(
    {"adapter", "logit_bias", "logprobs", "prompt_logprobs", "resuming", "top_logprobs"}
)
_BY_INPUT = ("temperature", "seed", *PENALTIES, "bad_words", "min_tokens", "min_p")
_OLDER_NAMES = {"seed": "random_seed", "min_tokens": "min_length"}
# The fields of vLLM's SamplingParams, over its releases, and the backend's own `lora_name`.
_VLLM_SETTINGS = frozenset(
    [
        *("n", "best_of", "use_beam_search", "length_penalty", "early_stopping"),
        *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "allowed_token_ids"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "bad_words"),
        *("max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos"),
        *("logprobs", "prompt_logprobs", "truncate_prompt_tokens", "detokenize", "output_kind"),
        *("include_stop_str_in_output", "skip_special_tokens", "spaces_between_special_tokens"),
        *("guided_decoding", "structured_outputs", "logits_processors", "extra_args", "lora_name"),
    ]
)


@dataclass(frozen=True, slots=True)
class TextModel:
    kind: Kind
    datatypes: dict[str, str]
    """Of its inputs."""
    outputs: tuple[str, ...]
    """Those that the gateway reads."""
    own_outputs: frozenset[str]
    """Those that the text contract lacks."""
    is_batched: bool
    streams: bool
    repeats_its_text: bool
    """Each response of a stream holds the whole answer so far."""

    @classmethod
    def of(cls, config: ModelConfig) -> Self | None:
        datatypes = {each.name: wire_datatype(each.data_type) for each in config.input}
        outputs = {each.name for each in config.output}
        kind = next((kind for mark, kind in _MARKS.items() if mark in datatypes), None)
        required = {each.name for each in config.input if not each.optional}
        takes_text = datatypes.get("text_input") == "BYTES" and "text_output" in outputs
        if not (kind and takes_text and required <= _ALWAYS_SENT | {"stream", "streaming"}):
            return None
        accumulates = config.parameters.get("accumulate_tokens")
        return cls(
            kind,
            datatypes,
            tuple(each for each in _READ_OUTPUTS if each in outputs),
            frozenset(outputs - text.OUTPUTS.keys()),
            is_batched=config.max_batch_size > 0,
            streams=config.model_transaction_policy.decoupled,
            repeats_its_text=kind == "llm api"
            or bool(accumulates and accumulates.string_value.lower() in ("true", "yes", "1", "t")),
        )

    @property
    def takes_end_id(self) -> bool:
        return self.kind == "vllm" or "end_id" in self.datatypes

    def through(self, sampler: Sampler) -> Sampler:
        """What is left of its engine's sampler, with only this model's inputs to reach it by.

        The vLLM backend's name for a guide differs between releases, which it does not declare.
        """
        if self.kind == "vllm":
            lacks = _ONLY_WITH_TOKEN_IDS | {"guided_decoding"}
            return Sampler("Triton's vLLM backend", lacks)
        missing = {each for each in _BY_INPUT if not self._input_for(each)}
        if not self.datatypes.keys() >= set(GUIDE_INPUTS):
            missing.add("guided_decoding")
        name = "a model that takes text" if sampler.name == BUILT_IN.name else sampler.name
        return Sampler(name, sampler.lacks | missing | _ONLY_WITH_TOKEN_IDS)

    def reads_parameter(self, name: str) -> bool:
        """The vLLM backend also takes its settings as a request's parameters."""
        return self.kind == "vllm" and name in _VLLM_SETTINGS

    def alone_takes(self, name: str, values: Sequence[Any]) -> bool:
        """Whether it has this input, and the text contract would refuse it with these values."""
        if name not in self.datatypes:
            return False
        if name in text.NEUTRAL_VALUES:
            return any(each not in text.NEUTRAL_VALUES[name] for each in values)
        return name not in text.INPUTS

    def write(self, prompt: str, request: TextRequest, asked: TokenRequest) -> list[Tensor]:
        """`asked` is the same request in tokens. Stop strings are left for the reader to find."""
        settings = _settings(request, asked)
        stream = asked.stream and self.streams
        values: dict[str, Any] = {"text_input": prompt.encode(), "stream": stream}
        values |= {"streaming": stream, "exclude_input_in_output": True}
        values |= dict.fromkeys([*_WISHES, "sampling_param_exclude_input_from_output"], True)
        if self.kind == "vllm":
            values["sampling_parameters"] = json.dumps(_for_vllm(settings)).encode()
        else:
            values |= self._as_inputs(settings, request, asked)
        return [self._tensor(name, each) for name, each in values.items() if name in self.datatypes]

    def _as_inputs(
        self, settings: dict[str, Any], request: TextRequest, asked: TokenRequest
    ) -> dict[str, Any]:
        prefix = "sampling_param_" if self.kind == "llm api" else ""
        values: dict[str, Any] = {f"{prefix}top_k": 1} if asked.sampling.greedy else {}
        if asked.end_id is not None:
            values["end_id"] = asked.end_id
        if not asked.sampling.greedy:  # with neither top_k nor top_p, TensorRT-LLM is greedy
            values[f"{prefix}top_p"] = 1.0
        for setting, value in settings.items():
            if name := self._input_for(setting):
                values[name] = value
            elif setting != "seed" or request.has_own_seed:
                raise InvalidRequest(f"{_as_asked(setting, value)} is not supported by this model")
        if guide := asked.guide:
            values["guided_decoding_guide_type"] = guide.kind.encode()
            values |= {"guided_decoding_guide": guide.text.encode()} if guide.text else {}
        return values

    def _input_for(self, setting: str) -> str | None:
        prefix = "sampling_param_" if self.kind == "llm api" else ""
        names = (prefix + setting, _OLDER_NAMES.get(setting, ""))
        return next((each for each in names if each in self.datatypes), None)

    def _tensor(self, name: str, value: Any) -> Tensor:
        values = [each.encode() for each in value] if isinstance(value, tuple) else [value]
        shape = (1, len(values)) if self.is_batched else (len(values),)
        return Tensor(name, self.datatypes[name], shape, values)


def _settings(request: TextRequest, asked: TokenRequest) -> dict[str, Any]:
    """Those that ask for something, by the text contract's names."""
    sampling = asked.sampling
    settings: dict[str, Any] = {
        "max_tokens": asked.max_tokens,
        "min_tokens": asked.min_tokens,
        "bad_words": request.bad_words,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty != 1 and sampling.repetition_penalty,
    }
    if not sampling.greedy:
        settings |= {"temperature": sampling.temperature, "top_k": sampling.top_k}
        settings |= {"top_p": sampling.top_p < 1 and sampling.top_p, "min_p": sampling.min_p}
    settings = {name: value for name, value in settings.items() if value}
    if not sampling.greedy and (sampling.seed or request.has_own_seed):
        settings["seed"] = sampling.seed % 2**63
    if request.end_id is not None:
        settings["end_id"] = max(-1, request.end_id)
    return settings


def _for_vllm(settings: dict[str, Any]) -> dict[str, Any]:
    settings = {"temperature": 0.0} | settings
    if (end_id := settings.pop("end_id", None)) is not None:
        settings |= {"ignore_eos": True, "stop_token_ids": [end_id] if end_id >= 0 else []}
    return settings


def _as_asked(setting: str, value: Any) -> str:
    return "ignore_eos, or a negative end_id," if (setting, value) == ("end_id", -1) else setting
