"""Comparing the fast path with the plain one before anything is served."""

from array import array
from random import Random

import torch
from torch import Tensor

from headrace.core.errors import SetupError
from headrace.core.requests import TokenRequest
from headrace.runtime.engine.blocks import BLOCK_TOKENS, blocks_for
from headrace.runtime.engine.engine import Runner
from headrace.runtime.engine.model import Model
from headrace.runtime.engine.sequence import Chunk, Sequence

_TEXT_TOKENS = (96, 32, 16)
_CHUNK_TOKENS = (1, 1, 3, 40)
# Simulated on a CPU with SmolLM2, rounding alone differs by 1.4% in 16 bits. In FP8, where the
# least difference can tip a value to the next, it is 7%. With no rotation at all it is over 30%.
_MOST_ERROR = 0.1
_MOST_FP8_ERROR = 0.22


def check_runner(fast: Runner, plain: Runner, model: Model, sequences: int, tokens: int) -> None:
    """It takes no more `sequences` or `tokens` than these, and writes over the cache's start."""
    most = _MOST_FP8_ERROR if model.is_fp8 else _MOST_ERROR
    if not (error := difference(fast, plain, model, sequences, tokens)) < most:
        raise SetupError(
            f"the fast kernels differ from the plain path by {error:.0%} on this machine, so "
            "nothing is served; set engine.kernels to false to use the plain one"
        )


def difference(fast: Runner, plain: Runner, model: Model, sequences: int, tokens: int) -> float:
    """The median token's, in whichever is worse of decoding and prompts: their kernels differ."""
    errors: dict[bool, list[Tensor]] = {}
    # The fast path goes first, or it could pass on what the plain one had left in the cache.
    ours, theirs = (_states(each, model, sequences, tokens) for each in (fast, plain))
    for chunk, states in theirs.items():
        relative = (ours[chunk] - states).norm(dim=1) / states.norm(dim=1)
        errors.setdefault(len(states) == 1, []).append(relative)
    return float(torch.stack([torch.cat(each).median() for each in errors.values()]).max())


def _states(
    runner: Runner, model: Model, sequences: int, tokens: int
) -> dict[tuple[int, int], Tensor]:
    """Of every token of a few texts, by the text and the start of the chunk that computed it."""
    source, texts, taken = Random(0), [], 0
    for length in _TEXT_TOKENS[:sequences]:
        if (length := min(length, tokens - taken * BLOCK_TOKENS)) > 0:
            prompt = source.choices(range(model.architecture.vocab_size), k=length)
            texts.append(text := Sequence(TokenRequest(prompt, 1)))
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
