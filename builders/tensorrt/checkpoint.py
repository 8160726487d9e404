"""From a Hugging Face checkpoint to TensorRT-LLM's own, which `trtllm-build` compiles.

ModelOpt can export one only while it quantizes. Doing it from the saved checkpoint lets an FP8
source be compiled, and the parallelism be changed without quantizing again. The tests hold the
result equal to ModelOpt's.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from headrace.builders.tensorrt.families import family_settings
from headrace.builders.tensorrt.limits import check_compilable, check_parallelism
from headrace.builders.tensorrt.shards import Projection, Tensors, joined, stacked
from headrace.core.checkpoint import Architecture, Experts
from headrace.core.fp8 import MODELOPT_ALGORITHMS
from headrace.runtime.engine.weights import Weights

_HEAD_NORMS = {
    "attention.q_layernorm": "self_attn.q_norm",
    "attention.k_layernorm": "self_attn.k_norm",
}
_BLOCKS = (("attention", "input_layernorm"), ("mlp", "post_layernorm"))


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


class _Converter:
    def __init__(self, source: Path, architecture: Architecture, slices: int, stages: int) -> None:
        self._architecture = architecture
        self._slices = slices
        self._stages = stages
        self._weights = Weights(source, torch.device("cpu"), torch.float32)
        self._weights.check(architecture)
        half = self._weights.stored("model.norm.weight").dtype == torch.float16
        self._dtype = torch.float16 if half else torch.bfloat16

    def tensors(self, stage: int, part: int) -> Tensors:
        """One rank's. A stage numbers its layers from 0."""
        count = self._architecture.layers // self._stages
        tensors = {
            f"transformer.layers.{index}.{name}": tensor
            for index in range(count)
            for name, tensor in self._layer(stage * count + index, part).items()
        }
        if stage == 0:
            embeddings = self._vocabulary(self._weights.embeddings_module, part)
            tensors["transformer.vocab_embedding.weight"] = embeddings
        if stage == self._stages - 1:
            tensors["lm_head.weight"] = self._vocabulary(self._weights.head_module, part)
            tensors["transformer.ln_f.weight"] = self._norm("model.norm")
        return tensors

    def config(self) -> dict[str, Any]:
        model, fp8 = self._architecture, self._architecture.fp8
        mapping = {
            "world_size": self._slices * self._stages,
            "tp_size": self._slices,
            "pp_size": self._stages,
        }
        if model.experts:
            mapping |= {"moe_tp_size": self._slices, "moe_ep_size": 1}
        return family_settings(model) | {
            "dtype": str(self._dtype).removeprefix("torch."),
            "logits_dtype": "float32",
            "vocab_size": model.vocab_size,
            "hidden_size": model.hidden_size,
            "num_hidden_layers": model.layers,
            "num_attention_heads": model.heads,
            "num_key_value_heads": model.kv_heads,
            "head_size": model.head_size,
            "max_position_embeddings": model.context_tokens,
            "norm_epsilon": model.norm_epsilon,
            "position_embedding_type": "rope_gpt_neox",
            "use_parallel_embedding": True,
            "embedding_sharding_dim": 0,
            "mapping": mapping,
            "quantization": {
                "quant_algo": MODELOPT_ALGORITHMS[fp8.scaling] if fp8 else None,
                "kv_cache_quant_algo": "FP8" if fp8 and fp8.kv_cache else None,
                "exclude_modules": ["lm_head", *(self._excluded() if fp8 else [])],
            },
        }

    def _excluded(self) -> list[str]:
        """With each kept block goes its norm, which the per-channel recipe would make FP8."""
        blocks = list(self._architecture.kept_projections().values())
        patterns = []
        for position, kept in enumerate(blocks[: len(blocks) // self._stages]):
            layer, (module, norm) = f"transformer.layers.{position // 2}", _BLOCKS[position % 2]
            if all(kept):
                patterns += [f"{layer}.{module}*", f"{layer}.{norm}"]
            elif module == "mlp" and self._architecture.experts:
                patterns.append(f"{layer}.mlp.router")
        return patterns

    def _layer(self, index: int, part: int) -> Tensors:
        model, layer = self._architecture, f"model.layers.{index}"
        norms = {
            each.replace("post_attention", "post"): each
            for each in (*model.family.attention_norms, *model.family.mlp_norms)
        }
        if model.family.normalizes_heads:
            norms |= _HEAD_NORMS
        modules = {name: {"weight": self._norm(f"{layer}.{ours}")} for name, ours in norms.items()}
        modules |= self._attention(f"{layer}.self_attn", part)
        block = model.mlp_block(index)
        modules |= (
            self._mixture(block, model.experts, part) if model.experts else self._mlp(block, part)
        )
        if model.fp8 and model.fp8.kv_cache:
            scales = torch.stack(self._weights.cache_scales(f"{layer}.self_attn"))
            modules["attention"] = {"kv_cache_scaling_factor": scales.max()[None]}
        return {f"{name}.{key}": each for name in modules for key, each in modules[name].items()}

    def _attention(self, block: str, part: int) -> dict[str, Tensors]:
        """Where there are more ranks than KV heads, several ranks hold the same head."""
        model, slices = self._architecture, self._slices
        sizes = [each * model.head_size for each in (model.heads, model.kv_heads, model.kv_heads)]
        queries, *others = self._projections(block, model.family.qkv, sizes)
        shares = min(slices, model.kv_heads)
        own = [each.share_of_outputs(shares, part * shares // slices) for each in others]
        output = self._projection(f"{block}.o_proj")
        return {
            "attention.qkv": joined(queries.share_of_outputs(slices, part), *own),
            "attention.dense": joined(output.share_of_inputs(slices, part)),
        }

    def _mlp(self, block: str, part: int) -> dict[str, Tensors]:
        """Their `gate` is our `up_proj`. Where `fc` holds both, that one comes first."""
        model = self._architecture
        whole = self._projections(block, model.family.gate_up, [model.mlp_size] * 2)
        gate, up = (each.share_of_outputs(self._slices, part) for each in whole)
        down = joined(self._projection(f"{block}.down_proj").share_of_inputs(self._slices, part))
        if len(model.family.gate_up) == 1:
            return {"mlp.fc": joined(up, gate), "mlp.proj": down}
        return {"mlp.fc": joined(gate), "mlp.gate": joined(up), "mlp.proj": down}

    def _mixture(self, block: str, experts: Experts, part: int) -> dict[str, Tensors]:
        """Every rank holds a slice of every expert."""
        names, count = experts.names, experts.count
        sizes = [experts.size] * 2 * count
        firsts = self._projections(block, names.of_all(names.gate_up, count), sizes)
        firsts = [each.share_of_outputs(self._slices, part) for each in firsts]
        sizes = [self._architecture.hidden_size] * count
        downs = self._projections(block, names.of_all([names.down], count), sizes)
        pairs = zip(firsts[::2], firsts[1::2], strict=True)
        return {
            "mlp.router": {"weight": self._weights.vector(f"{block}.{names.router}.weight")},
            "mlp.fc": stacked([joined(up, gate) for gate, up in pairs]),
            "mlp.proj": stacked(
                [joined(each.share_of_inputs(self._slices, part)) for each in downs]
            ),
        }

    def _projections(self, block: str, names: Sequence[str], sizes: list[int]) -> list[Projection]:
        """One of each size, whether the checkpoint holds them apart or joined."""
        found = [self._projection(f"{block}.{name}") for name in names]
        return found[0].split(sizes) if len(found) == 1 else found

    def _projection(self, module: str) -> Projection:
        return Projection.read(self._weights, module, self._dtype)

    def _vocabulary(self, module: str, part: int) -> Tensor:
        table = self._weights.vector(f"{module}.weight").to(self._dtype)
        padded = torch.nn.functional.pad(table, (0, 0, 0, -len(table) % self._slices))
        return padded.chunk(self._slices)[part]

    def _norm(self, module: str) -> Tensor:
        weight = self._weights.vector(f"{module}.weight") + self._architecture.family.norm_offset
        return weight.to(self._dtype)
