"""What a model's config.json says about the work of a step: its weights, arithmetic and cache."""

import re
from dataclasses import dataclass
from typing import Any

from headrace.core.decoder_settings import stated_context_tokens, text_settings
from headrace.core.errors import ConfigError

# Keys that only models of these kinds set. Their steps do not cost what a transformer's do.
_OTHER_KINDS = {
    "state-space layers": r"mamba.*|ssm_.*|state_size|hybrid_override_pattern",
    "linear attention": r"linear_(attn|conv|key|num).*|.*linear_attention.*",
    "recurrent or convolutional layers": r"lru_width|_?block_types|conv_L_cache|full_attn_idxs",
    "sparse attention": r"index_topk|sparse_attention.*",
    "layers of different sizes": r"block_configs|global_head_dim|swa_.*|num_kv_shared_layers",
    "an encoder and a decoder": r"is_encoder_decoder|cross_attention_layers",
}
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_MAX_SIZE = 1 << 32


@dataclass(frozen=True, slots=True)
class Experts:
    count: int
    chosen: int
    """By each token."""
    size: int
    layers: int
    shared_size: int = 0
    """Of the experts that every token passes through, together."""


@dataclass(frozen=True, slots=True)
class LatentAttention:
    """DeepSeek's: all heads share one compressed key and value for each token."""

    query_rank: int
    kv_rank: int
    rope_size: int
    value_size: int


@dataclass(frozen=True, slots=True)
class Shape:
    """A decoder-only transformer. Counts of parameters leave out norms and biases."""

    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    is_gated: bool = True
    experts: Experts | None = None
    latent: LatentAttention | None = None

    @property
    def embedding_parameters(self) -> int:
        """Of one table. The output's is as large."""
        return self.vocab_size * self.hidden_size

    @property
    def layer_parameters(self) -> int:
        return self._parameters(self.experts.count if self.experts else 0)

    @property
    def active_parameters(self) -> int:
        """Those of the layers' that one token meets."""
        return self._parameters(self.experts.chosen if self.experts else 0)

    @property
    def active_mlp_width(self) -> int:
        """Over all layers, for one token."""
        return self._mlp_width(self.experts.chosen if self.experts else 0)

    @property
    def prefill_pair_flops(self) -> int:
        """For one token of a prompt to attend to another."""
        value_size = self.latent.value_size if self.latent else self.head_size
        return 2 * self.layers * self.heads * (self.head_size + value_size)

    @property
    def decode_pair_flops(self) -> int:
        """For a new token to attend to a cached one."""
        if latent := self.latent:
            return 2 * self.layers * self.heads * (2 * latent.kv_rank + latent.rope_size)
        return self.prefill_pair_flops

    def cached_values(self, tensor_parallel: int) -> int:
        """For each token, on each GPU. A latent, or a KV head, is copied and never split."""
        if latent := self.latent:
            return self.layers * (latent.kv_rank + latent.rope_size)
        return 2 * self.layers * self.head_size * max(1, self.kv_heads // tensor_parallel)

    def _parameters(self, experts: int) -> int:
        mlps = (3 if self.is_gated else 2) * self.hidden_size * self._mlp_width(experts)
        return self.layers * self._attention_parameters() + mlps

    def _mlp_width(self, experts: int) -> int:
        if (mixture := self.experts) is None:
            return self.layers * self.mlp_size
        dense = (self.layers - mixture.layers) * self.mlp_size
        return dense + mixture.layers * (experts * mixture.size + mixture.shared_size)

    def _attention_parameters(self) -> int:
        hidden, queries = self.hidden_size, self.heads * self.head_size
        if (latent := self.latent) is None:
            return 2 * hidden * (queries + self.kv_heads * self.head_size)
        query = latent.query_rank * (hidden + queries) or hidden * queries
        values = self.heads * latent.value_size
        keys = queries - self.heads * latent.rope_size
        compress = hidden * (latent.kv_rank + latent.rope_size)
        return query + compress + latent.kv_rank * (keys + values) + values * hidden


class ModelSettings:
    """A config.json. Where it is of a model that also sees or hears, the part about text."""

    def __init__(self, whole: dict[str, Any], source: str) -> None:
        nested = whole.get("text_config")
        self._is_multimodal = isinstance(nested, dict) or "vision_config" in whole
        self.values: dict[str, Any] = whole | text_settings(whole)
        self._whole = whole
        self._source = source

    @property
    def context_tokens(self) -> int | None:
        is_stated = self._size("max_position_embeddings", default=0)
        return stated_context_tokens(self._whole) if is_stated else None

    @property
    def has_window(self) -> bool:
        """Whether some layers attend only to the latest tokens."""
        values = self.values
        window = values.get("sliding_window") or values.get("attention_chunk_size")
        return bool(window) and values.get("use_sliding_window") is not False

    def shape(self) -> Shape:
        """Or a refusal that names what cannot be estimated."""
        self._require_transformer()
        layers, hidden = self._size("num_hidden_layers"), self._size("hidden_size")
        heads, latent = self._size("num_attention_heads"), self._latent()
        if latent:
            head_size = self._size("qk_nope_head_dim") + latent.rope_size
        else:
            head_size = self._size("head_dim", default=max(1, hidden // heads))
        return Shape(
            layers,
            hidden,
            self._size("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size"),
            heads,
            self._kv_heads(heads),
            head_size,
            self._size("vocab_size"),
            self._is_gated(),
            self._experts(layers),
            latent,
        )

    def _require_transformer(self) -> None:
        quantization = self.values.get("quantization_config")
        if isinstance(quantization, dict) and quantization.get("bits") not in (None, 8):
            raise self._refusal(f"has weights of {quantization['bits']!r:.20} bits")
        for kind, pattern in _OTHER_KINDS.items():
            if key := self._key_like(pattern):
                raise self._refusal(f"has {kind} ({key})")
        for layer_type in self._list("layer_types"):
            if str(layer_type) not in _ATTENTION_LAYERS:
                raise self._refusal(f"has layers of the type {layer_type}")
        for architecture in map(str, self._list("architectures")):
            generates = architecture.endswith(("ForCausalLM", "LMHeadModel"))
            if not (generates or (self._is_multimodal and architecture.endswith("Generation"))):
                raise self._refusal(f"is a {architecture}, and not a decoder that writes text")

    def _kv_heads(self, heads: int) -> int:
        """Falcon's newer layers have `num_kv_heads`, whatever `multi_query` says."""
        if self.values.get("multi_query") and not self.values.get("new_decoder_architecture"):
            return 1
        return self._size("num_key_value_heads", "num_kv_heads", default=heads)

    def _is_gated(self) -> bool:
        """No key says so. SiLU goes with a gate, and among the other activations only Gemma's."""
        usual = "gelu" if self.values.get("model_type") == "falcon" else "silu"
        activation = str(self.values.get("hidden_act", usual))
        is_gemma = "gemma" in str(self.values.get("model_type"))
        return is_gemma or not re.search("gelu|relu|xielu", activation)

    def _latent(self) -> LatentAttention | None:
        if not (kv_rank := self._size("kv_lora_rank", default=0)):
            return None
        query_rank = self._size("q_lora_rank", default=0)
        sizes = self._size("qk_rope_head_dim"), self._size("v_head_dim")
        return LatentAttention(query_rank, kv_rank, *sizes)

    def _experts(self, layers: int) -> Experts | None:
        if not (count := self._size(*_EXPERT_COUNTS, default=0)):
            if key := self._key_like(r".*experts|moe_.*"):
                raise self._refusal(f"has experts of an unknown layout ({key})")
            return None
        size = self._size("moe_intermediate_size", "intermediate_size")
        # Llama 4 has one shared expert, and does not say so.
        is_llama4 = "llama4" in str(self.values.get("model_type"))
        shared = self._size("n_shared_experts", "num_shared_experts", default=int(is_llama4))
        shared_size = self._size(
            "shared_expert_intermediate_size", "shared_intermediate_size", default=shared * size
        )
        chosen = min(count, self._size("num_experts_per_tok"))
        return Experts(count, chosen, size, self._expert_layers(layers), shared_size)

    def _expert_layers(self, layers: int) -> int:
        if isinstance(flags := self.values.get("moe_layer_freq"), list):
            return min(layers, sum(map(bool, flags)))
        every = self._size(
            "decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", default=1
        )
        dense = self._size("first_k_dense_replace", default=0) + len(self._list("mlp_only_layers"))
        return max(0, layers - dense) // every

    def _size(self, *keys: str, default: int | None = None) -> int:
        """Under the first of the keys that is set."""
        for key in keys:
            if not (value := self.values.get(key)):
                continue
            if type(value) is not int or not 0 < value < _MAX_SIZE:
                raise self._refusal(f"has {key} as {value!r:.40}, and not as a size")
            return value
        if default is None:
            raise ConfigError(
                f"config.json of {self._source} lacks {keys[-1]}; add it to a copy of the file, "
                "and name that copy's folder"
            )
        return default

    def _list(self, key: str) -> list[Any]:
        value = self.values.get(key)
        return value if isinstance(value, list) else []

    def _key_like(self, pattern: str) -> str | None:
        found = (key for key, value in self.values.items() if value and re.fullmatch(pattern, key))
        return next(found, None)

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(
            f"{self._source} {reason}, so its step times cannot be estimated; measure them with "
            "`headrace ramp --save-profile`"
        )
