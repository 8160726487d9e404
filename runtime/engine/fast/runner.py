"""Running steps with the fused kernels. Each is padded to a size that has a CUDA graph.

A graph holds the whole decoder, for prompts and decoding alike, since a busy engine has few steps
without a prompt. The head stays outside, as it takes only the rows that are sampled.
A model with adapters has a second graph of each size, for the steps that have one in them.
"""

import bisect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.runtime.engine.adapters import AdaptedContext, Adapters
from headrace.runtime.engine.blocks import blocks_for
from headrace.runtime.engine.fast.adapting import FusedUpdates, bank_tables
from headrace.runtime.engine.fast.context import FusedContext
from headrace.runtime.engine.layout import Layout, resolved, upload
from headrace.runtime.engine.model import Context, Model
from headrace.runtime.engine.sequence import Chunk


def step_sizes(most: int) -> list[int]:
    """Beyond the first few, padding is under an eighth of a step."""
    sizes = [16]
    while sizes[-1] < most:
        sizes.append(sizes[-1] + max(16, 1 << (sizes[-1].bit_length() - 4)))
    return sizes


class FastRunner:
    def __init__(
        self,
        model: Model,
        cache: Tensor,
        context_tokens: int,
        sequences: int,
        step_tokens: int,
        *,
        graphs: bool,
        adapters: Adapters | None = None,
    ) -> None:
        self._model = model
        self._adapters = adapters
        self._sizes = step_sizes(step_tokens)
        tables = cache.new_zeros(sequences * blocks_for(context_tokens), dtype=torch.int32)
        self._hidden = cache.new_empty((self._sizes[-1], model.architecture.hidden_size))
        self._contexts = [
            FusedContext(model, cache, tables, size, sequences) for size in self._sizes
        ]
        self._runs: list[Callable[[], None]] = [
            partial(self._compute, each.tokens, each) for each in self._contexts
        ]
        self._adapted_runs: list[Callable[[], None]] = []
        if adapters:
            of_banks = bank_tables(adapters)
            self._updates = [FusedUpdates(of_banks, size, model.device) for size in self._sizes]
            self._adapted_runs = [
                partial(self._compute, each.tokens, AdaptedContext(each, adapters, updates))
                for each, updates in zip(self._contexts, self._updates, strict=True)
            ]
        if graphs:
            # The largest first, so that the others find room in the memory that it took.
            memory = torch.cuda.graph_pool_handle()
            for runs in (self._adapted_runs, self._runs):
                runs[::-1] = [_captured(run, memory) for run in reversed(runs)]

    def __call__(self, chunks: list[Chunk], last_results: Tensor) -> Tensor:
        layout = Layout(chunks)
        index = bisect.bisect_left(self._sizes, len(layout.tokens))
        (context := self._contexts[index]).load(layout)
        context.tokens.copy_(resolved(context.tokens, last_results))
        if self._adapters and (of_rows := self._adapters.of_rows(chunks, layout)) is not None:
            self._updates[index].load(of_rows)
            self._adapted_runs[index]()
        else:
            self._runs[index]()
        return self._hidden[upload(layout.sampled_rows, self._model.device)]

    def _compute(self, tokens: Tensor, context: Context) -> None:
        self._hidden[: len(tokens)] = self._model(tokens, context)


def _captured(run: Callable[[], None], memory: Any) -> Callable[[], None]:
    run()  # kernels are compiled at their first launch, which a capture would not allow
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=memory):
        run()
    return graph.replay
