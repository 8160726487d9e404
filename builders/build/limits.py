"""Checks that a pool's LLMs will load and be of use, made before any work starts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from headrace.builders.tensorrt.engine import DRAFT_TOKENS, TOKENS_PER_BLOCK
from headrace.core.checkpoint import Architecture
from headrace.core.config.models import Llm
from headrace.core.config.schema import Intent
from headrace.core.errors import ConfigError, HeadraceError

_USABLE_SHARE = 0.9
_RUNTIME_BYTES = 2e9  # on each GPU, for CUDA's context and a step's own tensors
_USEFUL_CONTEXTS = 8
_USEFUL_TOKENS = 65_536


@contextmanager
def about(model: str) -> Iterator[None]:
    try:
        yield
    except HeadraceError as error:
        raise type(error)(f"models.{model}: {error}") from None


def weight_bytes(model: Architecture) -> int:
    """An engine holds its head apart from its embeddings, even where they are tied."""
    total = 2 * 2 * model.vocab_size * model.hidden_size
    for block, kept in model.kept_projections().items():
        total += model.block_parameters(block) * (2 if any(kept) else 1)
    return total


def check_tokens(llm: Llm, most_tokens: int | None, intents: Mapping[str, Intent]) -> None:
    """`most_tokens` is the model's own context, where that is known."""
    engine, context = llm.engine, llm.context_tokens or most_tokens
    if context and most_tokens and context > most_tokens:
        raise ConfigError(f"context_tokens is {context}, above the model's {most_tokens}")
    for name, intent in intents.items():
        if context and (intent.max_tokens or 0) >= context:
            raise ConfigError(f"intents.{name}.max_tokens fills its whole context of {context}")
    if engine.runtime == "torch" or engine.max_batch_tokens is None:
        return
    needed = engine.max_batch_size * (1 + DRAFT_TOKENS * engine.speculation)
    if engine.max_batch_tokens < needed or engine.max_batch_tokens % TOKENS_PER_BLOCK:
        raise ConfigError(
            f"max_batch_tokens is {engine.max_batch_tokens}; for a max_batch_size of "
            f"{engine.max_batch_size} it must be at least {needed}, and a multiple of "
            f"{TOKENS_PER_BLOCK}"
        )


def cache_tokens(llms: Mapping[str, tuple[Llm, Architecture]], gpu_gb: float) -> dict[str, int]:
    """How many tokens each LLM can cache, when those of a pool share its GPUs equally."""
    weights = sum(weight_bytes(model) / llm.engine.ranks for llm, model in llms.values())
    spare = (gpu_gb * 1e9 - weights - _RUNTIME_BYTES * len(llms)) * _USABLE_SHARE
    room = {}
    for name, (llm, model) in llms.items():
        room[name] = max(0, int(spare / len(llms) / _token_bytes(llm, model)))
        context = llm.context_tokens or model.context_tokens
        useful = max(context, min(_USEFUL_CONTEXTS * context, _USEFUL_TOKENS))
        if room[name] < (needed := llm.engine.kv_cache_tokens or useful):
            raise ConfigError(
                f"models.{name}: weights take {weights / 1e9:.0f} GB of each {gpu_gb:g} GB GPU, "
                f"which leaves a cache of {room[name]} tokens, and it needs {needed}; raise "
                "tensor_parallel, quantize, or lower context_tokens"
            )
    return room


def require_stated_caches(llms: Mapping[str, Llm], unsized: str) -> None:
    """A pool's GPU cannot be divided for them when the size of one is unknown."""
    for name, llm in llms.items() if len(llms) > 1 else ():
        if llm.engine.runtime != "torch" and llm.engine.kv_cache_tokens is None:
            raise ConfigError(
                f"models.{name}: the size of {unsized} is unknown, so its pool's memory cannot be "
                "shared out; set engine.kv_cache_tokens, or use a pool for each model"
            )


def _token_bytes(llm: Llm, model: Architecture) -> int:
    heads = -(-model.kv_heads // llm.engine.tensor_parallel)
    width = 1 if model.fp8 and model.fp8.kv_cache else 2
    return model.layers // llm.engine.pipeline_parallel * 2 * heads * model.head_size * width
