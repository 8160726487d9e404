"""The families of decoder that the built-in engine and the FP8 builders know.

A family says how it differs from Llama: which keys of config.json it reads, what its tensors are
called, and a few switches. docs/engine.md shows how to add one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, slots=True)
class ExpertNames:
    """Of a mixture's modules. `{}` is an expert's number; without it, one tensor stacks all."""

    block: str
    router: str
    gate_up: tuple[str, ...]
    down: str

    @property
    def stacked(self) -> bool:
        return "{}" not in self.down

    def of_all(self, parts: Sequence[str], count: int) -> list[str]:
        """The modules that hold these parts of `count` experts, one expert after another."""
        numbers = range(1 if self.stacked else count)
        return [part.format(number) for number in numbers for part in parts]


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    """As in `architectures`."""
    model_type: str
    defaults: Mapping[str, Any]
    """The keys that transformers reads for this family, and what it takes for a missing one."""
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    experts: ExpertNames | None = None
    attention_norms: tuple[str, ...] = ("input_layernorm",)
    """The norm of the block's input, and of its output if that has one."""
    mlp_norms: tuple[str, ...] = ("post_attention_layernorm",)
    norm_offset: float = 0.0
    """Added to the weights of every norm."""
    normalizes_heads: bool = False
    has_qkv_bias: bool = False
    """Whatever `attention_bias` says."""
    scales_embeddings: bool = False
    """By the square root of their size."""
    overflows_float16: bool = False


_COMMON = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
}

LLAMA = Family("LlamaForCausalLM", "llama", _COMMON | {"attention_bias": False, "mlp_bias": False})

_MISTRAL = _COMMON | {
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}
MISTRAL = Family("MistralForCausalLM", "mistral", _MISTRAL | {"layer_types": None})
MINISTRAL = replace(MISTRAL, name="MinistralForCausalLM", model_type="ministral")
MIXTRAL = Family(
    "MixtralForCausalLM",
    "mixtral",
    _MISTRAL
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    experts=ExpertNames(
        "block_sparse_moe", "gate", ("experts.{}.w1", "experts.{}.w3"), "experts.{}.w2"
    ),
)

_QWEN = _COMMON | {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
_QWEN_WINDOWS = {"max_window_layers": 28, "layer_types": None}
QWEN2 = Family("Qwen2ForCausalLM", "qwen2", _QWEN | _QWEN_WINDOWS, has_qkv_bias=True)
QWEN3 = Family(
    "Qwen3ForCausalLM",
    "qwen3",
    _QWEN | _QWEN_WINDOWS | {"head_dim": 128, "attention_bias": False},
    normalizes_heads=True,
)
QWEN3_MOE = Family(
    "Qwen3MoeForCausalLM",
    "qwen3_moe",
    _QWEN
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24}
    | {"num_key_value_heads": 4, "attention_bias": False}
    | {"num_experts": 128, "num_local_experts": None, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 768, "norm_topk_prob": False}
    | {"decoder_sparse_step": 1, "mlp_only_layers": None},
    experts=ExpertNames(
        "mlp", "gate", ("experts.{}.gate_proj", "experts.{}.up_proj"), "experts.{}.down_proj"
    ),
    normalizes_heads=True,
)

GEMMA3 = Family(
    "Gemma3ForCausalLM",
    "gemma3_text",
    {key: value for key, value in _COMMON.items() if key != "hidden_act"}
    | {"vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216}
    | {"num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4}
    | {"head_dim": 256, "query_pre_attn_scalar": 256, "attention_bias": False}
    | {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True}
    | {"max_position_embeddings": 131_072, "rope_theta": 1e6, "rope_local_base_freq": 10_000.0}
    | {"sliding_window": 4096, "sliding_window_pattern": 6, "layer_types": None}
    | {"final_logit_softcapping": None, "attn_logit_softcapping": None}
    | {"use_bidirectional_attention": False},
    attention_norms=("input_layernorm", "post_attention_layernorm"),
    mlp_norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    norm_offset=1.0,
    normalizes_heads=True,
    scales_embeddings=True,
    overflows_float16=True,
)

PHI3 = Family(
    "Phi3ForCausalLM",
    "phi3",
    _COMMON
    | {"vocab_size": 32_064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5}
    | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
    | {"partial_rotary_factor": 1.0, "sliding_window": None},
    qkv=("qkv_proj",),
    gate_up=("gate_up_proj",),
)

_GRANITE = _COMMON | {
    "attention_bias": False,
    "attention_multiplier": 1.0,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}
GRANITE = Family("GraniteForCausalLM", "granite", _GRANITE | {"mlp_bias": False})
GRANITE_MOE = Family(
    "GraniteMoeForCausalLM",
    "granitemoe",
    _GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 2},
    experts=ExpertNames("block_sparse_moe", "router.layer", ("input_linear",), "output_linear"),
)

_ALL = (
    *(LLAMA, MISTRAL, MINISTRAL, MIXTRAL, QWEN2, QWEN3, QWEN3_MOE),
    *(GEMMA3, PHI3, GRANITE, GRANITE_MOE),
)
FAMILIES = {each.name: each for each in _ALL} | {"Gemma3ForConditionalGeneration": GEMMA3}


def architecture_name(settings: Mapping[str, Any]) -> str:
    names = settings.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else "none in config.json"


def family_of(settings: Mapping[str, Any]) -> Family | None:
    """Where `model_type` names another of the families, transformers goes by that."""
    if (named := FAMILIES.get(architecture_name(settings))) is None:
        return None
    return next((each for each in _ALL if each.model_type == settings.get("model_type")), named)
