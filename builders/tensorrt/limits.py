"""What each runtime cannot take, and which runtime can."""

from headrace.core.checkpoint import Architecture
from headrace.core.config.engines import Runtime
from headrace.core.errors import ConfigError

_MAX_SUGGESTED = 8


def check_runtime(runtime: Runtime, architecture: Architecture, pipeline_parallel: int) -> None:
    fp8 = architecture.fp8
    if runtime == "tensorrt-llm":
        check_compilable(architecture, pipeline_parallel)
        _check_cache(architecture)
    elif runtime == "torch":
        architecture.require_readable_weights()
    elif fp8 and fp8.producer == "compressed-tensors":
        if fp8.scaling == "per-tensor":
            raise _needs("tensorrt-llm or torch", "static per-tensor compressed-tensors")
        # It reads these as shell patterns, and would quantize what they should spare.
        if any(each.startswith("re:") and "lm_head" not in each for each in fp8.kept):
            raise _needs("tensorrt-llm or torch", "a regular expression in `ignore`")


def check_parallelism(model: Architecture, tensor_parallel: int, pipeline_parallel: int) -> None:
    def splits(ways: int) -> bool:
        whole_heads = model.kv_heads % ways == 0 or ways % model.kv_heads == 0
        return whole_heads and model.heads % ways == 0 and model.mlp_size % ways == 0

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
    fp8 = architecture.fp8
    if architecture.normalizes_heads:
        raise _needs("tensorrt-llm-api or torch", "Qwen3")
    if fp8 is None:
        return
    architecture.require_readable_weights()
    kept = list(fp8.kept_projections(architecture.layers).values())
    if any(any(block) and not all(block) for block in kept):
        raise _needs("tensorrt-llm-api or torch", "a block that is only partly FP8")
    # An engine's stages number their layers alike, and share one list of those that are kept.
    if kept != kept[: len(kept) // pipeline_parallel] * pipeline_parallel:
        raise _needs("tensorrt-llm-api", "pipeline stages that keep different layers in 16 bits")


def _check_cache(architecture: Architecture) -> None:
    """Otherwise the builder turns paged context attention off, and with it chunking and reuse."""
    if (fp8 := architecture.fp8) and fp8.kv_cache:
        kept = fp8.kept_projections(architecture.layers)
        if fp8.scaling != "per-tensor" or any(any(kept[b]) for b in kept if b.endswith("attn")):
            feature = "an FP8 cache without per-tensor FP8 attention"
            raise _needs("tensorrt-llm-api or torch", feature)


def _needs(runtimes: str, feature: str) -> ConfigError:
    return ConfigError(f"this runtime cannot take {feature}; use the runtime {runtimes}")


def _choice(numbers: list[int]) -> str:
    *most, last = map(str, numbers)
    return f"{', '.join(most)} or {last}" if most else last
