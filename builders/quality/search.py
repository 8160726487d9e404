"""Finding the fewest blocks to keep in 16 bits, so that a quantized model passes its gate.

Blocks are ranked by the divergence that each causes alone. Bisection then finds the shortest
start of that ranking that passes. Errors add up almost independently, so this is near the true
minimum, which no search could afford.
"""

import bisect
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.torch import save_file

from headrace.builders.quality.forward import Scorer, States
from headrace.builders.quality.report import Measures, judge, text_measures
from headrace.builders.quality.scores import Scores, Windows
from headrace.core.config.engines import Gate
from headrace.core.errors import SetupError
from headrace.core.tensors import INDEX_FILE
from headrace.runtime.engine.model import Block, Head, load_block

_RANKING_TOKENS = 512


def blocks_to_keep(
    quantized: Path,
    original: Path,
    baseline: Scores,
    gate: Gate,
    tell: Callable[[str], None],
    on_grammar: Callable[[Path, Scores], Measures] | None = None,
) -> list[str]:
    """`on_grammar` measures a checkpoint beside the baseline, which is slow, and so comes last."""
    scorer, plain = Scorer(quantized, baseline.windows), Scorer(original, baseline.windows)
    tell("ranking the blocks by the harm that each does alone")
    ranking = _most_harmful_first(quantized, original, baseline.windows)
    names = list(scorer.architecture.blocks)

    def passes(count: int) -> bool:
        def block(position: int) -> Block:
            weights = plain.weights if position in ranking[:count] else scorer.weights
            return load_block(position, weights, scorer.architecture)  # which keeps an FP8 cache

        report = judge(text_measures(scorer.score(baseline, block), baseline), gate)
        if report.passed and on_grammar:
            with _mixed(quantized, plain, [names[each] for each in ranking[:count]]) as folder:
                report = judge(report.measures | on_grammar(folder, baseline), gate)
        tell(f"with {count} kept: {'; '.join(report.failures) or 'passes'}")
        return report.passed

    count = bisect.bisect_left(range(len(ranking)), True, key=passes)
    if count == len(ranking):
        raise SetupError("no choice of layers passes; turn the FP8 cache off, or ease the gate")
    return [names[position] for position in sorted(ranking[:count])]


@contextmanager
def _mixed(quantized: Path, original: Scorer, kept: list[str]) -> Iterator[Path]:
    """The quantized checkpoint, and one more file of weights that replace some of its own."""
    projections = original.architecture.blocks
    names = [f"{block}.{each}.weight" for block in kept for each in projections[block]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for path in quantized.iterdir():
            (folder / path.name).symlink_to(path.resolve())
        # Files are read in the order of their names, and the last to hold a tensor counts.
        tensors = {name: original.weights.stored(name).cpu() for name in names}
        save_file(tensors, folder / "model~kept.safetensors")
        files = {path.name: path.name for path in folder.glob("model*.safetensors")}
        (index := folder / INDEX_FILE).unlink(missing_ok=True)
        index.write_text(json.dumps({"weight_map": files}))
        yield folder


def _most_harmful_first(quantized: Path, original: Path, windows: Windows) -> list[int]:
    """One pass, in which each block starts a variant that has only that block quantized."""
    sample = windows[: 1 + np.searchsorted(np.cumsum(list(map(len, windows))), _RANKING_TOKENS)]
    scorer, plain = Scorer(quantized, sample), Scorer(original, sample)
    exact = plain.embed()
    variants: list[States] = []
    for position in plain.positions:
        block = plain.block(position)
        variants = [plain.through(block, states) for states in variants]
        variants.append(plain.through(scorer.block(position), exact))
        exact = plain.through(block, exact)
    head = Head(plain.weights, plain.architecture)
    baseline = plain.read_out(head, exact, None)
    harm = [np.asarray(plain.read_out(head, each, baseline).divergence).mean() for each in variants]
    return sorted(plain.positions, key=lambda position: -np.nan_to_num(harm[position], nan=np.inf))
