"""Running steps with the fused kernels. Each is padded to a size that has a CUDA graph.

A graph holds the whole decoder, for prompts and decoding alike, since a busy engine has few steps
without a prompt. The head stays outside, as it takes only the rows that are sampled.
"""

import bisect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.runtime.engine.blocks import blocks_for
from headrace.runtime.engine.fast.context import FusedContext
from headrace.runtime.engine.layout import Layout, resolved, upload
from headrace.runtime.engine.model import Model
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
    ) -> None:
        self._model = model
        self._sizes = step_sizes(step_tokens)
        tables = cache.new_zeros(sequences * blocks_for(context_tokens), dtype=torch.int32)
        self._hidden = cache.new_empty((self._sizes[-1], model.architecture.hidden_size))
        self._contexts = [
            FusedContext(model, cache, tables, size, sequences) for size in self._sizes
        ]
        self._runs: list[Callable[[], None]] = [
            partial(self._compute, each) for each in self._contexts
        ]
        if graphs:
            # The largest first, so that the others find room in the memory that it took.
            memory = torch.cuda.graph_pool_handle()
            self._runs = [_captured(run, memory) for run in reversed(self._runs)][::-1]

    def __call__(self, chunks: list[Chunk], last_results: Tensor) -> Tensor:
        layout = Layout(chunks)
        index = bisect.bisect_left(self._sizes, len(layout.tokens))
        (context := self._contexts[index]).load(layout)
        context.tokens.copy_(resolved(context.tokens, last_results))
        self._runs[index]()
        return self._hidden[upload(layout.sampled_rows, self._model.device)]

    def _compute(self, context: FusedContext) -> None:
        self._hidden[: len(context.tokens)] = self._model(context.tokens, context)


def _captured(run: Callable[[], None], memory: Any) -> Callable[[], None]:
    run()  # kernels are compiled at their first launch, which a capture would not allow
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=memory):
        run()
    return graph.replay
