"""Scoring texts with a checkpoint, one block at a time.

Every text goes through a block before the next block is loaded. Only one is ever in memory, so a
model of any size can be scored on one GPU, or on none. The blocks are the built-in engine's own.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from headrace.builders.quality.scores import TOP_TOKENS, Scores, Windows
from headrace.core.checkpoint import Architecture
from headrace.runtime.engine import rotary
from headrace.runtime.engine.fp8 import FP8
from headrace.runtime.engine.loading import open_weights
from headrace.runtime.engine.model import Block, Embeddings, Head, PlainContext, load_block
from headrace.runtime.engine.weights import Weights

States = list[Tensor]

_GROUP_TOKENS = 4096
_HEAD_TOKENS = 512
_SCALED_SQUARE = 128


class _Group(PlainContext):
    """Whole windows that are computed together, less each one's last token."""

    def __init__(
        self, windows: Windows, architecture: Architecture, tables: Tensor, dtype: torch.dtype
    ) -> None:
        device = tables.device
        self.tokens = torch.tensor([t for each in windows for t in each[:-1]], device=device)
        self._architecture = architecture
        self._lengths = [len(each) - 1 for each in windows]
        positions = torch.cat([torch.arange(length, device=device) for length in self._lengths])
        long = None
        if short := architecture.short_tokens:
            lengths = torch.tensor(self._lengths, device=device)
            long = (lengths > short).long().repeat_interleave(lengths)
        self.rotations = rotary.rotations(architecture, tables, positions, long, dtype)

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        by_head = (each.transpose(0, 1)[None] for each in (queries, keys, values))
        windows = zip(*(torch.split(each, self._lengths, 2) for each in by_head), strict=True)
        results = [self._attend(layer, *each) for each in windows]
        return torch.cat(results, dim=2)[0].transpose(0, 1).flatten(1)

    def _attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        length, reach, mask = queries.shape[2], self._architecture.windows[layer], None
        if reach and reach < length:
            mask = queries.new_ones((length, length), dtype=torch.bool).tril().triu(1 - reach)
        scale = self._architecture.attention_scale
        return scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )


class _BlockScaledWeights(Weights):
    """FP8 with a scale for each square of a matrix, which the built-in engine does not run.

    It is scored with its own weights, but without the rounding of its activations.
    """

    def matrix(self, module: str) -> Tensor:
        values = self.stored(f"{module}.weight").flatten(0, -2)
        if values.dtype != FP8:
            return values
        scales = self.optional(f"{module}.weight_scale_inv")
        scales = self.stored(f"{module}.weight_scale") if scales is None else scales
        spread = (
            scales.flatten(0, -2)
            .repeat_interleave(_SCALED_SQUARE, 0)
            .repeat_interleave(_SCALED_SQUARE, 1)
        )
        return (values.float() * spread[: values.shape[0], : values.shape[1]]).to(self.dtype)


def _open(folder: Path, architecture: Architecture) -> Weights:
    if not (architecture.fp8 and architecture.fp8.scaling == "per-block"):
        return open_weights(folder)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return _BlockScaledWeights(folder, device, torch.float32)


class Scorer:
    def __init__(self, folder: Path, windows: Windows) -> None:
        self.architecture = Architecture.read(folder)
        self.weights = _open(folder, self.architecture)
        self.weights.check(self.architecture)
        self._windows = windows
        frequencies = rotary.frequencies(self.architecture).to(self.weights.device)
        ends = itertools.accumulate(map(len, windows))
        grouped = itertools.groupby(windows, key=lambda _: next(ends) // _GROUP_TOKENS)
        self._groups = [
            _Group(list(each), self.architecture, frequencies, self.weights.dtype)
            for _, each in grouped
        ]

    @property
    def positions(self) -> range:
        return range(2 * self.architecture.layers)

    def block(self, position: int) -> Block:
        return load_block(position, self.weights, self.architecture)

    def score(
        self, baseline: Scores | None = None, block: Callable[[int], Block] | None = None
    ) -> Scores:
        """`block` may supply some blocks from another checkpoint."""
        states = self.embed()
        for position in self.positions:
            states = self.through((block or self.block)(position), states)
        return self.read_out(Head(self.weights, self.architecture), states, baseline)

    def embed(self) -> States:
        embeddings = Embeddings(self.weights, self.architecture)
        return [embeddings(group.tokens) for group in self._groups]

    @torch.inference_mode()
    def through(self, block: Block, states: States) -> States:
        pairs = zip(states, self._groups, strict=True)
        return [block(hidden, group) for hidden, group in pairs]

    @torch.inference_mode()
    def read_out(self, head: Head, states: States, baseline: Scores | None) -> Scores:
        targets = torch.tensor([token for each in self._windows for token in each[1:]])
        surprise, top_ids, top_logprobs, divergence = [], [], [], []
        for rows, logprobs in _log_probabilities(head, states):
            surprise.append(-logprobs.gather(1, targets[rows, None])[:, 0])
            top = logprobs.topk(min(TOP_TOKENS, logprobs.shape[1]))
            top_ids.append(top.indices.int())
            top_logprobs.append(top.values)
            if baseline:
                ours = logprobs.gather(1, torch.from_numpy(baseline.top_ids[rows]).long())
                divergence.append(_divergence(torch.from_numpy(baseline.top_logprobs[rows]), ours))
        return Scores(
            tokens=np.concatenate(self._windows),
            lengths=np.array([len(each) for each in self._windows]),
            surprise=torch.cat(surprise).numpy(),
            top_ids=torch.cat(top_ids).numpy(),
            top_logprobs=torch.cat(top_logprobs).numpy(),
            divergence=torch.cat(divergence).numpy() if baseline else None,
        )


def _log_probabilities(head: Head, states: States) -> Iterator[tuple[slice, Tensor]]:
    start = 0
    for hidden in torch.split(torch.cat(states), _HEAD_TOKENS):
        yield slice(start, start + len(hidden)), head(hidden).float().log_softmax(dim=-1).cpu()
        start += len(hidden)


def _divergence(theirs: Tensor, ours: Tensor) -> Tensor:
    def with_the_rest(logprobs: Tensor) -> Tensor:
        rest = (1 - logprobs.double().exp().sum(dim=1, keepdim=True)).clamp(min=1e-6)
        return torch.cat([logprobs.double(), rest.log()], dim=1)

    theirs, ours = with_the_rest(theirs), with_the_rest(ours)
    return (theirs.exp() * (theirs - ours)).sum(dim=1).clamp(min=0)
