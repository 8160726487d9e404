"""From a Hugging Face checkpoint to TensorRT-LLM's own, which `trtllm-build` compiles.

ModelOpt can export one only while it quantizes. Doing it from the saved checkpoint lets an FP8
source be compiled, and the parallelism be changed without quantizing again. The tests hold the
result equal to ModelOpt's.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from headrace.builders.tensorrt.limits import check_compilable, check_parallelism
from headrace.core.checkpoint import Architecture
from headrace.core.errors import ConfigError
from headrace.core.fp8 import MODELOPT_ALGORITHMS
from headrace.core.rope import Rope
from headrace.runtime.engine.fp8 import Fp8Weight, to_fp8
from headrace.runtime.engine.weights import Weights

Tensors = dict[str, Tensor]

# Ours for theirs, and the dimension that tensor parallelism splits. `gate` is not `gate_proj`.
_LINEARS = {
    "attention.qkv": (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), 0),
    "attention.dense": (("self_attn.o_proj",), 1),
    "mlp.fc": (("mlp.gate_proj",), 0),
    "mlp.gate": (("mlp.up_proj",), 0),
    "mlp.proj": (("mlp.down_proj",), 1),
}
_NORMS = {"input_layernorm": "input_layernorm", "post_layernorm": "post_attention_layernorm"}
_HEAD_NORMS = {
    "attention.q_layernorm": "self_attn.q_norm",
    "attention.k_layernorm": "self_attn.k_norm",
}
_QWEN_TYPES = {"Qwen2ForCausalLM": "qwen2", "Qwen3ForCausalLM": "qwen3"}
_BLOCKS = {"self_attn": ("attention", "input_layernorm"), "mlp": ("mlp", "post_layernorm")}


def convert(source: Path, out: Path, tensor_parallel: int, pipeline_parallel: int) -> None:
    architecture = Architecture.read(source)
    check_parallelism(architecture, tensor_parallel, pipeline_parallel)
    check_compilable(architecture, pipeline_parallel)
    converter = _Converter(source, architecture, tensor_parallel, pipeline_parallel)
    out.mkdir(exist_ok=True)
    for rank in range(tensor_parallel * pipeline_parallel):
        tensors = converter.tensors(*divmod(rank, tensor_parallel))
        whole = {
            name: each.clone(memory_format=torch.contiguous_format)
            for name, each in tensors.items()
        }
        save_file(whole, out / f"rank{rank}.safetensors")
    (out / "config.json").write_text(json.dumps(converter.config(), indent=2))


def _scaling(rope: Rope) -> dict[str, Any] | None:
    if rope.rope_type == "default":
        return None
    keys = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    return {key: getattr(rope, key) for key in ("rope_type", *keys)}


class _Converter:
    def __init__(self, source: Path, architecture: Architecture, slices: int, stages: int) -> None:
        self._architecture = architecture
        self._slices = slices
        self._stages = stages
        self._weights = Weights(source, torch.device("cpu"), torch.float32)
        self._weights.check(architecture)
        half = self._weights.stored("model.norm.weight").dtype == torch.float16
        self._dtype = torch.float16 if half else torch.bfloat16
        if architecture.family.name in _QWEN_TYPES and self._has_bias("self_attn.o_proj"):
            # The builder would drop it, with only a warning.
            raise ConfigError("a Qwen engine has no bias on o_proj; use the runtime torch")

    def tensors(self, stage: int, part: int) -> Tensors:
        """One rank's. A stage numbers its layers from 0."""
        count = self._architecture.layers // self._stages
        tensors = {
            f"transformer.layers.{index}.{name}": tensor
            for index in range(count)
            for name, tensor in self._layer(f"model.layers.{stage * count + index}", part).items()
        }
        if stage == 0:
            embeddings = self._vocabulary(self._weights.embeddings_module, part)
            tensors["transformer.vocab_embedding.weight"] = embeddings
        if stage == self._stages - 1:
            tensors["lm_head.weight"] = self._vocabulary(self._weights.head_module, part)
            tensors["transformer.ln_f.weight"] = self._plain("model.norm.weight")
        return tensors

    def config(self) -> dict[str, Any]:
        model, fp8 = self._architecture, self._architecture.fp8
        config = {
            "architecture": model.family.name,
            "dtype": str(self._dtype).removeprefix("torch."),
            "logits_dtype": "float32",
            "vocab_size": model.vocab_size,
            "hidden_size": model.hidden_size,
            "intermediate_size": model.mlp_size,
            "num_hidden_layers": model.layers,
            "num_attention_heads": model.heads,
            "num_key_value_heads": model.kv_heads,
            "head_size": model.head_size,
            "max_position_embeddings": model.context_tokens,
            "hidden_act": "silu",
            "norm_epsilon": model.norm_epsilon,
            "position_embedding_type": "rope_gpt_neox",
            "rotary_base": model.ropes[0].rope_theta,
            "rotary_scaling": _scaling(model.ropes[0]),
            "attn_bias": self._has_bias("self_attn.q_proj"),
            "mlp_bias": self._has_bias("mlp.up_proj"),
            "use_parallel_embedding": True,
            "embedding_sharding_dim": 0,
            "mapping": {
                "world_size": self._slices * self._stages,
                "tp_size": self._slices,
                "pp_size": self._stages,
            },
            "quantization": {
                "quant_algo": MODELOPT_ALGORITHMS[fp8.scaling] if fp8 else None,
                "kv_cache_quant_algo": "FP8" if fp8 and fp8.kv_cache else None,
                "exclude_modules": ["lm_head", *self._excluded()],
            },
        }
        if model.family.name in _QWEN_TYPES:
            config |= {
                "qwen_type": _QWEN_TYPES[model.family.name],
                "seq_length": model.context_tokens,
            }
        return config

    def _excluded(self) -> list[str]:
        """With each kept block goes its norm, which the per-channel recipe would make FP8."""
        fp8 = self._architecture.fp8
        patterns = []
        layers = self._architecture.layers // self._stages
        for block, kept in (
            list(self._architecture.kept_projections().items())[: 2 * layers] if fp8 else ()
        ):
            *_, index, kind = block.split(".")
            module, norm = _BLOCKS[kind]
            if all(kept):
                patterns += [f"transformer.layers.{index}.{each}" for each in (f"{module}*", norm)]
        return patterns

    def _layer(self, layer: str, part: int) -> Tensors:
        norms = _NORMS | _HEAD_NORMS if self._architecture.family.normalizes_heads else _NORMS
        tensors = {
            f"{name}.weight": self._plain(f"{layer}.{ours}.weight") for name, ours in norms.items()
        }
        for name, (modules, dim) in _LINEARS.items():
            linear = self._linear([f"{layer}.{module}" for module in modules], dim, part)
            tensors |= {f"{name}.{key}": tensor for key, tensor in linear.items()}
        if (fp8 := self._architecture.fp8) and fp8.kv_cache:
            scales = torch.stack(self._weights.cache_scales(f"{layer}.self_attn"))
            tensors["attention.kv_cache_scaling_factor"] = scales.max()[None]
        return tensors

    def _linear(self, modules: list[str], dim: int, part: int) -> Tensors:
        def joined(tensors: list[Tensor], dim: int | None) -> Tensor:
            pairs = zip(modules, tensors, strict=True)
            return torch.cat([self._share(module, each, dim, part) for module, each in pairs])

        by_row = 0 if dim == 0 else None
        tensors = {}
        if self._weights.optional(f"{modules[0]}.bias") is not None:
            tensors["bias"] = joined([self._plain(f"{each}.bias") for each in modules], by_row)
        matrices = [self._weights.matrix(module) for module in modules]
        if plain := [each.to(self._dtype) for each in matrices if isinstance(each, Tensor)]:
            return tensors | {"weight": joined(plain, dim)}
        quantized = [each for each in matrices if isinstance(each, Fp8Weight)]
        if input_scales := [each.input_scale for each in quantized if each.input_scale is not None]:
            scale = torch.cat([each.scales for each in quantized]).max()
            values = [to_fp8(each.values.float(), scale / each.scales[0]) for each in quantized]
            tensors["weights_scaling_factor"] = scale[None]
            tensors["activation_scaling_factor"] = torch.stack(input_scales).max()[None]
        else:
            values = [each.values for each in quantized]
            tensors["per_channel_scale"] = joined([each.scales for each in quantized], by_row)
        return tensors | {"weight": joined(values, dim)}

    def _share(self, module: str, tensor: Tensor, dim: int | None, part: int) -> Tensor:
        """Where there are more ranks than KV heads, several ranks hold the same head."""
        if dim is None:
            return tensor
        shares = self._slices
        if module.endswith(("k_proj", "v_proj")):
            shares = min(shares, self._architecture.kv_heads)
        return tensor.chunk(shares, dim)[part * shares // self._slices]

    def _vocabulary(self, module: str, part: int) -> Tensor:
        table = self._plain(f"{module}.weight")
        padded = torch.nn.functional.pad(table, (0, 0, 0, -len(table) % self._slices))
        return padded.chunk(self._slices)[part]

    def _plain(self, name: str) -> Tensor:
        return self._weights.stored(name).to(self._dtype)

    def _has_bias(self, module: str) -> bool:
        return self._weights.optional(f"model.layers.0.{module}.bias") is not None
