"""A stand-in for trtllm-build. It refuses and changes what the real one does, and compiles nothing.

Its "engine" is the checkpoint. STAND_IN_WAIT names a file whose presence holds it up.
"""

import argparse
import json
import os
import shutil
import sys
import time
from fnmatch import fnmatchcase
from pathlib import Path

from safetensors import safe_open

SCALES = {
    None: [],
    "FP8": ["weights_scaling_factor", "activation_scaling_factor"],
    "FP8_PER_CHANNEL_PER_TOKEN": ["per_channel_scale"],
}
LINEARS = ["attention.qkv", "attention.dense", "mlp.fc", "mlp.gate", "mlp.proj"]


def parse():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("checkpoint_dir", "output_dir", "output_timing_cache"):
        parser.add_argument(f"--{name}", type=Path)
    numbers = {"max_batch_size": 2048, "max_seq_len": None, "max_num_tokens": 8192}
    for name, default in (numbers | {"tokens_per_block": 32, "max_draft_len": 0}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("use_paged_context_fmha", "use_fp8_context_fmha", "multiple_profiles"):
        parser.add_argument(f"--{name}", choices=["enable", "disable"])
    parser.add_argument("--kv_cache_type", choices=["paged", "continuous", "disabled"])
    parser.add_argument("--speculative_decoding_mode", choices=["lookahead_decoding", "medusa"])
    return parser.parse_args()


def required_tensors(config, stage):
    stages, quantization = config["mapping"]["pp_size"], config["quantization"]
    for index in range(config["num_hidden_layers"] // stages):
        layer = f"transformer.layers.{index}"
        yield from (f"{layer}.input_layernorm.weight", f"{layer}.post_layernorm.weight")
        is_gemma = config["architecture"] == "Gemma3ForCausalLM"
        if is_gemma:
            yield from (f"{layer}.{each}_feedforward_layernorm.weight" for each in ("pre", "post"))
        if "moe" in config:
            yield f"{layer}.mlp.router.weight"
        if is_gemma or config.get("qwen_type") in ("qwen3", "qwen3_moe"):
            yield from (f"{layer}.attention.{each}_layernorm.weight" for each in "qk")
        has_gate = "moe" not in config and config["architecture"] != "Phi3ForCausalLM"
        for module in (f"{layer}.{name}" for name in LINEARS if has_gate or name != "mlp.gate"):
            kept = any(fnmatchcase(module, each) for each in quantization["exclude_modules"])
            scales = [] if kept else SCALES[quantization["quant_algo"]]
            yield from (f"{module}.{name}" for name in ["weight", *scales])
    if stage == 0:
        yield "transformer.vocab_embedding.weight"
    if stage == stages - 1:
        yield from ("transformer.ln_f.weight", "lm_head.weight")


def build_network(config, flags):
    """Where the real one raises, minutes into a build."""
    quantization = config["quantization"]
    if config["architecture"].startswith("Qwen") and "qwen_type" not in config:
        sys.exit("AttributeError: 'QWenConfig' object has no attribute 'qwen_type'")
    if quantization["quant_algo"] != "FP8_PER_CHANNEL_PER_TOKEN":
        return
    if 10 <= float(os.environ.get("STAND_IN_CAPABILITY", "9.0")) < 12:
        sys.exit("RuntimeError: Per-channel or per-token scaling is not supported on SM>=100.")
    for index in range(config["num_hidden_layers"] // config["mapping"]["pp_size"]):
        attention = f"transformer.layers.{index}.attention"
        if any(fnmatchcase(attention, each) for each in quantization["exclude_modules"]):
            continue
        if "qwen_type" in config:
            sys.exit("TypeError: forward() got an unexpected keyword argument 'mrope_params'")
        if flags.speculative_decoding_mode:
            sys.exit("AssertionError: assert spec_decoding_use is not None")


flags = parse()
config = json.loads((flags.checkpoint_dir / "config.json").read_text())
flags.output_dir.mkdir()
print("building", flush=True)
while Path(os.environ.get("STAND_IN_WAIT", "/absent")).exists():
    time.sleep(0.05)
if failure := os.environ.get("STAND_IN_FAILURE"):
    sys.exit(failure)
build_network(config, flags)
for rank in range(config["mapping"]["world_size"]):
    path = flags.checkpoint_dir / f"rank{rank}.safetensors"
    required = set(required_tensors(config, rank // config["mapping"]["tp_size"]))
    if missing := required - set(safe_open(path, "numpy").keys()):
        sys.exit(f"Required but not provided tensors: {missing}")
    shutil.copy(path, flags.output_dir / f"rank{rank}.engine")

asked = flags.max_seq_len or config["max_position_embeddings"]
batch_tokens = max(min(flags.max_num_tokens, asked * flags.max_batch_size), flags.tokens_per_block)
if flags.speculative_decoding_mode:
    batch_tokens = max(batch_tokens, flags.max_batch_size * (flags.max_draft_len + 1))
fp8_cache, algorithm = (config["quantization"][k] for k in ("kv_cache_quant_algo", "quant_algo"))
paged = flags.use_paged_context_fmha != "disable" and (not fp8_cache or algorithm == "FP8")
build = {
    "max_seq_len": asked + flags.max_draft_len,
    "max_batch_size": flags.max_batch_size,
    "max_num_tokens": batch_tokens,
    "max_draft_len": flags.max_draft_len,
    "plugin_config": {"use_paged_context_fmha": paged},
}
engine = {"version": "1.2.1", "pretrained_config": config, "build_config": build}
(flags.output_dir / "config.json").write_text(json.dumps(engine))
