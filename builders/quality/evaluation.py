"""One model beside its baseline, on texts and perhaps on a grammar set."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from headrace.builders.quality import served
from headrace.builders.quality.grammar import GrammarSet
from headrace.builders.quality.report import Measures, bits_per_byte, text_measures
from headrace.builders.quality.scores import Scores, read_windows
from headrace.core.checkpoint import Architecture
from headrace.core.config.models import Checkpoint
from headrace.core.errors import ConfigError
from headrace.core.hub import fetch_llm
from headrace.core.requests import TokenRequest
from headrace.core.text.codec import TextCodec


class Evaluation:
    def __init__(
        self, codec: TextCodec, texts: Path, grammar: GrammarSet | None, tell: Callable[[str], None]
    ) -> None:
        self._codec = codec
        self._windows = read_windows(texts, codec)
        self._grammar = grammar
        self._tell = tell

    def baseline(self, name: str) -> Scores:
        """From a file of saved scores, or by scoring a checkpoint."""
        if not Path(name).is_file():
            return self.score(fetch_llm(Checkpoint(source=name)), name)
        scores = Scores.load(Path(name))
        if scores.windows != self._windows:
            raise ConfigError(f"{name} holds scores of other texts or tokens; save it again")
        if self._grammar and str(scores.grammar_digest) != self._grammar.digest:
            raise ConfigError(f"{name} lacks this grammar set or prompt; save it again with them")
        return scores

    def score(self, folder: Path, name: str, baseline: Scores | None = None) -> Scores:
        from headrace.builders.quality.forward import Scorer  # a served model needs no torch

        if TextCodec(folder).tokenizer.vocab_size != self._codec.tokenizer.vocab_size:
            raise ConfigError(f"{name} has another vocabulary, so it cannot be the baseline")
        self._tell(f"scoring {name} on {sum(map(len, self._windows))} tokens")
        scores = Scorer(folder, self._windows).score(baseline)
        if self._grammar:
            self._tell(f"correcting {len(self._grammar.sources)} sentences with {name}")
            corrections = self._grammar.correct(self._codec, partial(_generate_here, folder))
            scores.corrections = np.array(corrections)
            scores.grammar_digest = np.array(self._grammar.digest)
        return scores

    def measures(self, scores: Scores, baseline: Scores | None) -> Measures:
        measures = {"bits_per_byte": bits_per_byte(scores, self._codec.tokenizer)}
        measures |= text_measures(scores, baseline)
        if scores.corrections is not None:
            measures |= self._grammar_measures(scores.corrections.tolist(), baseline)
        return measures

    def grammar_measures(self, folder: Path, baseline: Scores) -> Measures:
        assert self._grammar
        corrections = self._grammar.correct(self._codec, partial(_generate_here, folder))
        return self._grammar_measures(corrections, baseline)

    def served_measures(self, address: str, model: str, baseline: Scores | None) -> Measures:
        def generate(requests: list[TokenRequest]) -> list[list[int]]:
            return asyncio.run(served.generate(address, model, requests))

        self._tell(f"asking {model} at {address}")
        longest = self._codec.context_tokens - 1
        measures = asyncio.run(
            served.served_measures(address, model, self._windows, baseline, longest)
        )
        if self._grammar:
            corrections = self._grammar.correct(self._codec, generate)
            measures |= self._grammar_measures(corrections, baseline)
        return measures

    def _grammar_measures(self, corrections: list[str], baseline: Scores | None) -> Measures:
        assert self._grammar
        theirs = None if baseline is None else np.asarray(baseline.corrections).tolist()
        return self._grammar.measures(corrections, theirs)


def _generate_here(folder: Path, requests: list[TokenRequest]) -> list[list[int]]:
    from headrace.runtime.engine.loading import load_engine
    from headrace.runtime.engine.options import EngineOptions

    longest = max(len(each.prompt) + each.max_tokens for each in requests)
    context_tokens = min(longest, Architecture.read(folder).context_tokens)
    engine = load_engine(folder, EngineOptions(context_tokens=context_tokens, max_batch_size=64))
    sequences = [engine.add(request) for request in requests]
    while engine.busy:
        engine.step()
    return [sequence.output for sequence in sequences]
