"""The tensors that a checkpoint must hold, and those that it must not.

A tensor that nothing reads is a part of the model that would be left out in silence.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from headrace.core.checkpoint import Architecture, read_settings
from headrace.core.errors import SetupError
from headrace.core.fp8 import TEXT_PREFIXES

Shapes = dict[str, tuple[int, ...]]

INDEX_FILE, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_OF_THE_DECODER = re.compile(r"model\.(layers|norm|embed_tokens)\.|lm_head\.|.*\.lora_")
_COMPUTED = re.compile(r"\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$")
# FP8's zero points are 0, and queries and attention's weights are never rounded here.
_SCALES = re.compile(
    r"\.((weight|input|[qkv]|prob)_(scale|zero_point)|weight_scale_inv|[kv]_proj\.output_scale)$"
)


def weight_files(folder: Path) -> list[str]:
    """As in transformers, a single file counts before the shards of an earlier save."""
    shards = read_settings(folder / INDEX_FILE).get("weight_map", {})
    if not isinstance(shards, dict):
        raise SetupError(f"weight_map in {folder / INDEX_FILE} must be an object")
    names = sorted(set(map(str, shards.values())))
    is_stale = SINGLE_FILE not in names and (folder / SINGLE_FILE).exists()
    return names if names and not is_stale else [SINGLE_FILE]


def plain_name(name: str) -> str:
    """What a tensor or module of a multimodal checkpoint would be called in one of text alone."""
    for prefix, plain in TEXT_PREFIXES.items():
        if name.startswith(prefix):
            return plain + name.removeprefix(prefix)
    return name


def check_tensors(model: Architecture, held: Mapping[str, Sequence[int]], source: str) -> None:
    """`held` has the shape of each tensor, by its plain name."""
    expected = expected_shapes(model)
    for name in held:
        is_known = name in expected or _COMPUTED.search(name) or _SCALES.search(name)
        if not is_known and _OF_THE_DECODER.match(name):
            advice = "use the config.json that it was saved with"
            if ".lora_" in name or ".base_layer." in name:
                advice = "merge the adapter into the weights, with PEFT's merge_and_unload"
            raise SetupError(
                f"{source} has the tensor {name}, which its config.json gives no use; {advice}"
            )
    if model.tied_embeddings:  # either stands in for the other
        del expected[EMBEDDINGS if HEAD in held and EMBEDDINGS not in held else HEAD]
    for name in expected:
        if name not in held:
            raise SetupError(f"{source} lacks the tensor {name}; save it again, whole")
    for name, shape in expected_shapes(model).items():
        if tuple(held.get(name, shape)) != shape:
            raise SetupError(
                f"{source} has {name} of the shape {list(held[name])}, and its config.json asks "
                f"for {list(shape)}; use the config.json that it was saved with"
            )


def expected_shapes(model: Architecture) -> Shapes:
    family, hidden = model.family, model.hidden_size
    table = (model.vocab_size, hidden)
    shapes: Shapes = {EMBEDDINGS: table, "model.norm.weight": (hidden,), HEAD: table}
    for index in range(model.layers):
        layer = f"model.layers.{index}"
        for norm in (*family.attention_norms, *family.mlp_norms):
            shapes[f"{layer}.{norm}.weight"] = (hidden,)
        shapes |= _attention(model, f"{layer}.self_attn")
        shapes |= _mixture(model, index) if model.has_experts(index) else _mlp(model, index)
    return shapes


def _attention(model: Architecture, block: str) -> Shapes:
    family, hidden = model.family, model.hidden_size
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    has_bias = model.attention_bias or family.has_qkv_bias
    shapes = _linears(block, family.qkv, [queries, keys, keys], hidden, has_bias)
    shapes |= _linears(block, ["o_proj"], [hidden], queries, model.attention_bias)
    if family.normalizes_heads:
        shapes |= {f"{block}.{part}_norm.weight": (model.head_size,) for part in "qk"}
    return shapes


def _mlp(model: Architecture, index: int) -> Shapes:
    block, hidden, size = model.mlp_block(index), model.hidden_size, model.mlp_size
    shapes = _linears(block, model.family.gate_up, [size, size], hidden, model.mlp_bias)
    return shapes | _linears(block, ["down_proj"], [hidden], size, model.mlp_bias)


def _mixture(model: Architecture, index: int) -> Shapes:
    experts = model.experts
    assert experts
    block, hidden, names = model.mlp_block(index), model.hidden_size, experts.names
    one = _linears(block, names.gate_up, [experts.size] * 2, hidden, False)
    one |= _linears(block, [names.down], [hidden], experts.size, False)
    shapes: Shapes = {f"{block}.{names.router}.weight": (experts.count, hidden)}
    if names.stacked:
        return shapes | {name: (experts.count, *shape) for name, shape in one.items()}
    return shapes | {name.format(each): one[name] for each in range(experts.count) for name in one}


def _linears(
    block: str, modules: Sequence[str], outputs: list[int], inputs: int, has_bias: bool
) -> Shapes:
    """One module for each of the outputs, or one that joins them all."""
    shapes: Shapes = {}
    for module, size in zip(modules, outputs if len(modules) > 1 else [sum(outputs)], strict=True):
        shapes[f"{block}.{module}.weight"] = (size, inputs)
        if has_bias:
            shapes[f"{block}.{module}.bias"] = (size,)
    return shapes
