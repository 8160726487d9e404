"""The inputs that NVIDIA's `ensemble` and `tensorrt_llm` models have in common."""

from typing import Any, cast

from headrace.core.contracts.tensors import Inputs, TensorSpec, decode_text
from headrace.core.errors import InvalidRequest
from headrace.core.requests import Guide, GuideKind

PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
GUIDE_INPUTS = ("guided_decoding_guide_type", "guided_decoding_guide")

_RETURN_FLAGS = (
    "return_log_probs",
    "return_context_logits",
    "return_generation_logits",
    "return_perf_metrics",
)

SPECS = (
    TensorSpec("min_tokens", "INT32"),
    TensorSpec("temperature", "FP32"),
    TensorSpec("seed", "UINT64"),
    *(TensorSpec(name, "FP32") for name in PENALTIES),
    TensorSpec("end_id", "INT32"),
    TensorSpec("pad_id", "INT32"),  # nothing is ever padded, so any value is honoured
    TensorSpec("exclude_input_in_output", "BOOL"),
    TensorSpec("return_num_input_tokens", "BOOL"),
    TensorSpec("return_num_output_tokens", "BOOL"),
    TensorSpec("beam_width", "INT32"),
    TensorSpec("num_return_sequences", "INT32"),
    *(TensorSpec(name, "BOOL") for name in _RETURN_FLAGS),
    TensorSpec("prompt_embedding_table", "FP16", (-1, -1)),
    TensorSpec("prompt_vocab_size", "INT32"),
    TensorSpec("lora_task_id", "UINT64"),
    TensorSpec("lora_weights", "FP16", (-1, -1)),
    TensorSpec("lora_config", "INT32", (-1, 3)),
    TensorSpec("guided_decoding_guide_type", "BYTES"),
    TensorSpec("guided_decoding_guide", "BYTES"),
)

NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "beam_width": (1,),
    "num_return_sequences": (1,),
    **dict.fromkeys(_RETURN_FLAGS, (False,)),
    "prompt_embedding_table": (),
    "prompt_vocab_size": (0,),
    "lora_task_id": (0,),
    "lora_weights": (),
    "lora_config": (),
}


def penalties(inputs: Inputs) -> dict[str, float]:
    return {name: value for name in PENALTIES if (value := inputs.one(name)) is not None}


def guide(inputs: Inputs) -> Guide | None:
    """Stock clients send empty strings to mean none."""
    kind, text = (decode_text(name, inputs.one(name, b"")) for name in GUIDE_INPUTS)
    if text and not kind:
        raise InvalidRequest("guided_decoding_guide needs a guided_decoding_guide_type")
    return Guide(cast(GuideKind, kind), text) if kind else None
