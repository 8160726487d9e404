"""`LoraConfig`, and what `LoraManager.load_from_hf` makes of an adapter's folder."""

import json
from dataclasses import dataclass, field

_HF_MODULES = {
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_dense": "o_proj",
    "mlp_h_to_4h": "gate_proj",
    "mlp_4h_to_h": "down_proj",
    "mlp_gate": "up_proj",
}


@dataclass
class LoraConfig:
    lora_dir: list[str] = field(default_factory=list)
    max_lora_rank: int = 64
    lora_target_modules: list[str] = field(default_factory=list)
    max_loras: int | None = None
    max_cpu_loras: int | None = None


def load(folder, config, model):
    """What is added to each projection's weight. It reads no pattern, and skips other modules."""
    from safetensors.torch import load_file

    settings = json.loads((folder / "adapter_config.json").read_text())
    shape = json.loads((model / "config.json").read_text())
    targets = {_HF_MODULES[each] for each in config.lora_target_modules}
    is_grouped = shape["num_key_value_heads"] != shape["num_attention_heads"]
    if is_grouped and "q_proj" in targets and not targets >= {"k_proj", "v_proj"}:
        raise RuntimeError("a missing K or V is filled in with zeros of hidden_size, too many")
    tensors, changes = load_file(folder / "adapter_model.safetensors"), {}
    for name, down in tensors.items():
        module = name.removesuffix(".lora_A.weight")
        if module != name and module.rpartition(".")[2] in targets:
            if (rank := len(down)) > config.max_lora_rank:
                raise RuntimeError("the rank is above max_lora_rank")
            scale = settings["lora_alpha"] / (rank**0.5 if settings.get("use_rslora") else rank)
            changes[module] = tensors[f"{module}.lora_B.weight"] @ down * scale
    return changes
