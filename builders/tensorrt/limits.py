"""What each runtime cannot take, and which runtime can."""

from collections.abc import Collection

from headrace.builders.tensorrt.families import can_speculate, is_qwen, uncompilable_features
from headrace.core.checkpoint import Architecture
from headrace.core.config.engines import EngineSettings, Runtime
from headrace.core.errors import ConfigError, SetupError
from headrace.core.families import GEMMA3, PHI3

_MAX_SUGGESTED = 8
_FIRST_WITH_FP8 = 8.9


def check_runtime(runtime: Runtime, architecture: Architecture, pipeline_parallel: int) -> None:
    if runtime == "tensorrt-llm":
        check_compilable(architecture, pipeline_parallel)
        _check_cache(architecture)
    elif runtime == "torch":
        architecture.require_readable_weights()
    else:
        _check_loadable(architecture)


def check_speculation(engine: EngineSettings, model: Architecture | None) -> None:
    if not engine.speculation:
        return
    if engine.runtime == "tensorrt-llm-api" and engine.pipeline_parallel > 1:
        raise ConfigError("tensorrt-llm-api cannot speculate across pipeline stages; drop one")
    if model is None:
        return
    if engine.runtime == "tensorrt-llm" and _has_per_channel_attention(model):
        raise _needs_other_attention("speculation")
    if engine.runtime == "tensorrt-llm" and not can_speculate(model):
        raise _needs("tensorrt-llm-api or torch", "speculation with Gemma, Phi-3 or a window")


def check_pool(runtimes: Collection[Runtime]) -> None:
    """Each would join MPI as the server's one rank, and the second would wait for ever."""
    if "tensorrt-llm" in runtimes and "tensorrt-llm-api" in runtimes:
        raise ConfigError(
            "tensorrt-llm and tensorrt-llm-api cannot share a server; give each a pool of its own"
        )


def check_gpu(model: Architecture, compute_capability: str) -> None:
    """For the GPU that compiles, since an engine runs on no other kind."""
    if model.fp8 is None:
        return
    capability = float(compute_capability)
    if capability < _FIRST_WITH_FP8:
        raise SetupError(
            f"FP8 engines need compute capability {_FIRST_WITH_FP8}, and this GPU has {capability}"
        )
    if model.fp8.scaling == "per-channel" and 10 <= capability < 12:
        raise SetupError(
            f"trtllm-build takes no per-channel FP8 at compute capability {capability}; use the "
            "per-tensor recipe"
        )


def check_parallelism(model: Architecture, tensor_parallel: int, pipeline_parallel: int) -> None:
    mlp_size = model.experts.size if model.experts else model.mlp_size

    def splits(ways: int) -> bool:
        whole_heads = model.kv_heads % ways == 0 or ways % model.kv_heads == 0
        return whole_heads and model.heads % ways == 0 and mlp_size % ways == 0

    if not splits(tensor_parallel):
        raise ConfigError(
            f"tensor_parallel is {tensor_parallel}, but the model has {model.heads} attention "
            f"heads and {model.kv_heads} KV heads; use "
            + _choice([ways for ways in range(1, _MAX_SUGGESTED + 1) if splits(ways)])
        )
    if model.layers % pipeline_parallel:
        raise ConfigError(
            f"pipeline_parallel is {pipeline_parallel}, but the model has {model.layers} layers; "
            "use "
            + _choice([ways for ways in range(1, _MAX_SUGGESTED + 1) if model.layers % ways == 0])
        )


def check_compilable(architecture: Architecture, pipeline_parallel: int) -> None:
    if feature := next(uncompilable_features(architecture, pipeline_parallel), None):
        raise _needs("tensorrt-llm-api or torch", feature)
    if architecture.fp8 is None:
        return
    architecture.require_readable_weights()
    kept = list(architecture.kept_projections().values())
    if any(any(block) and not all(block) for block in kept):
        raise _needs("torch", "a block that is only partly FP8")
    _check_experts(architecture)
    if architecture.experts and any(any(block) for block in kept[1::2]):
        raise _needs("tensorrt-llm-api or torch", "FP8 with some layers' experts in 16 bits")
    if architecture.family in (GEMMA3, PHI3) and architecture.fp8.scaling == "per-channel":
        raise ConfigError(
            f"this runtime cannot take {architecture.family.name} in per-channel FP8; use the "
            "per-tensor recipe, or the runtime tensorrt-llm-api"
        )
    if is_qwen(architecture) and _has_per_channel_attention(architecture):
        raise _needs_other_attention(architecture.family.name.removesuffix("ForCausalLM"))
    # An engine's stages number their layers alike, and share one list of those that are kept.
    if kept != kept[: len(kept) // pipeline_parallel] * pipeline_parallel:
        raise _needs("tensorrt-llm-api", "pipeline stages that keep different layers in 16 bits")


def _check_cache(architecture: Architecture) -> None:
    """Otherwise the builder turns paged context attention off, and with it chunking and reuse."""
    if (fp8 := architecture.fp8) and fp8.kv_cache:
        kept = architecture.kept_projections()
        if fp8.scaling != "per-tensor" or any(any(kept[b]) for b in kept if b.endswith("attn")):
            feature = "an FP8 cache without per-tensor FP8 attention"
            raise _needs("tensorrt-llm-api or torch", feature)


def _check_loadable(model: Architecture) -> None:
    """By `LLM`. The adapter restates a ModelOpt checkpoint's settings, and no others."""
    if (fp8 := model.fp8) is None:
        return
    if fp8.producer == "compressed-tensors":
        if fp8.scaling == "per-tensor":
            raise _needs("tensorrt-llm or torch", "static per-tensor compressed-tensors")
        if fp8.scaling == "per-channel":  # its scales have one dimension too many
            raise _needs("tensorrt-llm or torch", "per-channel compressed-tensors")
        # It reads these as shell patterns, and would quantize what they should spare.
        if any(each.startswith("re:") and "lm_head" not in each for each in fp8.kept):
            raise ConfigError("no runtime takes block scales with a regular expression in `ignore`")
    _check_experts(model)
    # It joins all of a block's projections but the last. One that is kept loses the others' scales.
    if any(len(set(block[:-1])) > 1 for block in model.kept_projections().values()):
        raise _needs("torch", "FP8 in only some of q, k and v, or of gate and up")


def _check_experts(model: Architecture) -> None:
    """Neither of TensorRT-LLM's kernels for a mixture has a scale for each channel."""
    if model.experts and model.fp8 and model.fp8.scaling == "per-channel":
        kept = model.kept_projections()
        if not all(all(kept[model.mlp_block(layer)]) for layer in model.experts.layers):
            raise ConfigError(
                "this runtime cannot take experts in per-channel FP8, the default recipe; use the "
                "per-tensor recipe, or the runtime torch"
            )


def _has_per_channel_attention(model: Architecture) -> bool:
    """The builder's layer for it lacks arguments that Qwen and lookahead decoding pass."""
    if model.fp8 is None or model.fp8.scaling != "per-channel":
        return False
    kept = model.kept_projections()
    return not all(all(kept[block]) for block in kept if block.endswith("attn"))


def _needs_other_attention(feature: str) -> ConfigError:
    return ConfigError(
        f"this runtime cannot take {feature} with per-channel FP8 attention; keep attention in 16 "
        "bits, use the per-tensor recipe, or use the runtime tensorrt-llm-api"
    )


def _needs(runtimes: str, feature: str) -> ConfigError:
    return ConfigError(f"this runtime cannot take {feature}; use the runtime {runtimes}")


def _choice(numbers: list[int]) -> str:
    *most, last = map(str, numbers)
    return f"{', '.join(most)} or {last}" if most else last
