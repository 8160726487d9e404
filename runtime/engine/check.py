"""Comparing the fast path with the plain one before anything is served.

Rounding alone sets them apart, by an amount that depends on the model: in FP8, the least difference
can tip a value to the next, and each layer builds on that. So the yardstick is how far the plain
path moves when it is nudged by about one rounding.
"""

import copy
import itertools
from array import array
from random import Random

import torch
from torch import Tensor

from headrace.core.errors import SetupError
from headrace.core.requests import TokenRequest
from headrace.runtime.engine.adapters import Adapters
from headrace.runtime.engine.attention import PlainRunner
from headrace.runtime.engine.blocks import BLOCK_TOKENS, blocks_for
from headrace.runtime.engine.engine import Runner
from headrace.runtime.engine.model import Model
from headrace.runtime.engine.sequence import Chunk, Sequence

_TEXT_TOKENS = (96, 32, 16)
_CHUNK_TOKENS = (1, 1, 3, 40)
_NUDGE = 1.0002
_MOST_NUDGES = 2
_NEGLIGIBLE = 0.03

States = dict[tuple[int, int], Tensor]


def check_runner(
    fast: Runner,
    model: Model,
    cache: Tensor,
    sequences: int,
    tokens: int,
    adapters: Adapters | None = None,
) -> None:
    """It takes no more `sequences` or `tokens` than these, and writes over the cache's start.

    With `adapters`, its texts take the last of those in turn, whose weights lie furthest in.
    """
    nudged = copy.copy(model)
    nudged.frequencies = model.frequencies * _NUDGE
    # The fast path goes first, or it could pass on what the plain one had left in the cache.
    runners = (fast, PlainRunner(model, cache, adapters), PlainRunner(nudged, cache, adapters))
    names = list(adapters.numbers)[::-1] if adapters else [""]
    ours, plain, moved = (_states(each, model, sequences, tokens, names) for each in runners)
    error, rounding = _difference(ours, plain), _difference(moved, plain)
    if not error < _NEGLIGIBLE + _MOST_NUDGES * rounding:
        raise SetupError(
            f"the fast kernels differ from the plain path by {error:.0%} on this machine, where "
            f"rounding explains {rounding:.0%}; set engine.kernels to false to use the plain one"
        )


def _difference(found: States, expected: States) -> float:
    """The median token's, in whichever is worse of decoding and prompts: their kernels differ."""
    errors: dict[bool, list[Tensor]] = {}
    for chunk, states in expected.items():
        relative = (found[chunk] - states).norm(dim=1) / states.norm(dim=1)
        errors.setdefault(len(states) == 1, []).append(relative)
    return float(torch.stack([torch.cat(each).median() for each in errors.values()]).max())


def _states(
    runner: Runner, model: Model, sequences: int, tokens: int, adapters: list[str]
) -> States:
    """Of every token of a few texts, by the text and the start of the chunk that computed it."""
    source, texts, taken = Random(0), [], 0
    for length, adapter in zip(_TEXT_TOKENS[:sequences], itertools.cycle(adapters)):
        if (length := min(length, tokens - taken * BLOCK_TOKENS)) > 0:
            prompt = source.choices(range(model.architecture.vocab_size), k=length)
            texts.append(text := Sequence(TokenRequest(prompt, 1, adapter=adapter)))
            text.blocks = array("i", range(taken, taken := taken + blocks_for(length)))[::-1]
    states, nothing = {}, torch.zeros(1, dtype=torch.long, device=model.device)
    while unfinished := [each for each in texts if each.computed < len(each.tokens)]:
        chunks = []
        for text in unfinished:
            size = min(source.choice(_CHUNK_TOKENS), len(text.tokens) - text.computed)
            chunks.append(Chunk(text, text.computed, text.computed + size, size))
            text.computed += size
        pieces = runner(chunks, nothing).split_with_sizes([chunk.samples for chunk in chunks])
        for chunk, piece in zip(chunks, pieces, strict=True):
            states[texts.index(chunk.sequence), chunk.start] = model.head.norm(piece).float()
    return states
