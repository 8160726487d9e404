"""The text contract: that of NVIDIA's stock `ensemble`, so that its clients work unchanged."""

import secrets
from collections.abc import Iterable
from typing import Any

from headrace.core.contracts import shared
from headrace.core.contracts.tensors import Inputs, Specs, Tensor, TensorSpec, decode_text
from headrace.core.errors import InvalidRequest
from headrace.core.requests import Sampling, TextEvent, TextRequest

MAX_WORDS = 64
MAX_WORD_BYTES = 1024

TEXT_INPUT = TensorSpec("text_input", "BYTES", optional=False)

INPUTS = Specs(
    TEXT_INPUT,
    TensorSpec("max_tokens", "INT32"),
    TensorSpec("stream", "BOOL"),
    TensorSpec("stop_words", "BYTES", (-1,)),
    TensorSpec("bad_words", "BYTES", (-1,)),
    TensorSpec("top_k", "INT32"),
    TensorSpec("top_p", "FP32"),
    *shared.SPECS,
    TensorSpec("length_penalty", "FP32"),
    TensorSpec("decoder_text_input", "BYTES"),
    TensorSpec("prompt_table_extra_id", "UINT64"),
    TensorSpec("embedding_bias_words", "BYTES", (-1,)),
    TensorSpec("embedding_bias_weights", "FP32", (-1,)),
)

OUTPUTS = Specs(
    TensorSpec("text_output", "BYTES", (-1,)),
    TensorSpec("reasoning_output", "BYTES"),
    TensorSpec("finish_reason", "BYTES"),
    TensorSpec("num_input_tokens", "INT32"),
    TensorSpec("num_output_tokens", "INT32"),
)

# Inside Triton a Python model cannot set response parameters, so the route is two more outputs.
ROUTER_OUTPUTS = Specs(
    *OUTPUTS.values(), TensorSpec("intent", "BYTES"), TensorSpec("routed_model", "BYTES")
)

_USUAL_INPUTS = frozenset(["text_input", "max_tokens", "stream"])
# Not `temperature`: an answer is greedy unless the request asks for more.
_MODEL_MAY_SET = frozenset(["min_tokens", "repetition_penalty"])
_MODEL_MAY_SET_IN_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
NEUTRAL_VALUES = shared.NEUTRAL_VALUES | {
    "length_penalty": (0.0, 1.0),
    "decoder_text_input": (b"",),
    "prompt_table_extra_id": (0,),
    "embedding_bias_words": (b"",),
    "embedding_bias_weights": (0.0,),
}


def read_request(tensors: Iterable[Tensor]) -> TextRequest:
    inputs = Inputs(tensors, INPUTS)
    max_tokens = inputs.at_least("max_tokens", 1)
    if inputs.has_only(_USUAL_INPUTS):
        text, stream = read_text(inputs.one("text_input")), inputs.one("stream", False)
        return TextRequest(text, max_tokens, stream=stream, unset=_MODEL_MAY_SET)
    inputs.refuse_unless_neutral(NEUTRAL_VALUES)
    min_tokens = inputs.at_least("min_tokens", 0) or 0
    if max_tokens is not None and min_tokens > max_tokens:
        raise InvalidRequest(f"min_tokens is {min_tokens}, above max_tokens ({max_tokens})")
    sampling = _sampling(inputs)
    return TextRequest(
        text=read_text(inputs.one("text_input")),
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        sampling=sampling,
        stop_words=_words(inputs, "stop_words"),
        bad_words=_words(inputs, "bad_words"),
        end_id=inputs.one("end_id"),
        stream=inputs.one("stream", False),
        echo=not inputs.one("exclude_input_in_output", True),
        has_own_seed=inputs.one("seed") is not None,
        unset=_unset(inputs, sampling),
        guide=shared.guide(inputs),
    )


def read_text(value: bytes) -> str:
    if not value:
        raise InvalidRequest("text_input is empty")
    return decode_text("text_input", value)


def write_event(event: TextEvent) -> list[Tensor]:
    """Like the stock ensemble's, these have no batch dimension."""
    values: dict[str, bytes | int] = {"text_output": event.text.encode()}
    if event.reasoning:
        values["reasoning_output"] = event.reasoning.encode()
    if event.finish:
        values["finish_reason"] = event.finish.reason.encode()
        values["num_input_tokens"] = event.finish.input_tokens
        values["num_output_tokens"] = event.finish.output_tokens
    return [Tensor(name, OUTPUTS[name].datatype, (1,), [value]) for name, value in values.items()]


def _sampling(inputs: Inputs) -> Sampling:
    """Greedy, unless a temperature, top_k or top_p asks for more. Zero is how clients omit one."""
    top_k = inputs.one("top_k", 0)
    top_p = inputs.one("top_p") or 1.0
    temperature = inputs.one("temperature", 1.0 if top_k > 1 or top_p < 1 else 0.0)
    seed = inputs.one("seed")
    if seed is None:
        seed = secrets.randbits(63) if temperature else 0
    penalties: dict[str, Any] = shared.penalties(inputs)
    return Sampling(temperature, top_k, top_p, seed, **penalties)


def _unset(inputs: Inputs, sampling: Sampling) -> frozenset[str]:
    names = {name for name in _MODEL_MAY_SET if inputs.one(name) is None}
    if not sampling.greedy:
        names |= {name for name in _MODEL_MAY_SET_IN_SAMPLING if not inputs.one(name)}
    return frozenset(names)


def _words(inputs: Inputs, name: str) -> tuple[str, ...]:
    # Stock clients send one empty string to mean none.
    words = [word for word in inputs.all(name) if word]
    if len(words) > MAX_WORDS or any(len(word) > MAX_WORD_BYTES for word in words):
        raise InvalidRequest(f"{name} takes up to {MAX_WORDS} strings of {MAX_WORD_BYTES} bytes")
    return tuple(decode_text(name, word) for word in words)
