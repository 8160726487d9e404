"""Scoring a model's corrections of a set of sentences."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from headrace.builders.examples import read_examples
from headrace.builders.quality.intervals import bootstrap
from headrace.builders.quality.report import Measures
from headrace.core.config.schema import Config, Intent
from headrace.core.config.texts import TextSettings
from headrace.core.errors import ConfigError, suggest
from headrace.core.requests import ChatOptions, TextRequest, TokenRequest
from headrace.core.text.codec import TextCodec
from headrace.core.text.completion import Completion
from headrace.core.text.scores import as_typed, drawn_counts, gleu

Generate = Callable[[list[TokenRequest]], list[list[int]]]

_SPARE_TOKENS = 16


def grammar_intent(config: Config, named: str | None, model: str | None = None) -> str:
    """The intent whose prompt asks for the corrections: as named, or else the obvious one."""
    if named and named not in config.intents:
        raise ConfigError(f"no intent is named {named!r}; {suggest(named, config.intents)}")
    own = [key for key, each in config.intents.items() if model in (None, each.model)]
    if named or "grammar" in own:
        return named or "grammar"
    choices = [key for key in config.intents if key in own or key == "grammar"]
    if len(choices) == 1:
        return choices[0]
    key = "gate.intent" if model else "--intent"
    advice = f"set {key} to one of {', '.join(choices)}" if choices else "add one for the model"
    raise ConfigError(f"a grammar set takes its prompt from an intent; {advice}")


@dataclass(frozen=True, slots=True)
class GrammarSet:
    sources: list[str]
    references: list[Sequence[str]]
    intent: Intent
    summary: str

    @classmethod
    def read(cls, path: Path, intent: Intent) -> Self:
        examples = read_examples(path)
        found = examples.references
        if bare := [source for source, references in found.items() if not references]:
            raise ConfigError(
                f"{path}: a grammar set needs a reference for every sentence, and {bare[0][:60]!r} "
                f"has none; it holds {examples.summary}"
            )
        return cls(list(found), list(found.values()), intent, f"{path}: {examples.summary}")

    @property
    def digest(self) -> str:
        asked = (self.sources, self.intent.model_dump(include={"prompt", "template", "shots"}))
        return hashlib.sha256(repr(asked).encode()).hexdigest()

    def correct(self, codec: TextCodec, generate: Generate) -> list[str]:
        """It compares weights, so every checkpoint is asked alike: greedily, with no reasoning."""
        codec = codec.configured(TextSettings(generation_config=False))
        completions = []
        for text in map(as_typed, self.sources):
            limit = 2 * len(codec.tokenizer.encode(text)) + _SPARE_TOKENS
            request = TextRequest(text, limit, chat=ChatOptions(reasoning=False))
            completions.append(Completion(codec, request, self.intent))
        answers = generate([each.token_request for each in completions])
        for completion, tokens in zip(completions, answers, strict=True):
            completion.feed(tokens)
        return [completion.finish().text for completion in completions]

    def measures(self, corrections: Sequence[str], baseline: Sequence[str] | None) -> Measures:
        systems = [self.sources, corrections, *([] if baseline is None else [baseline])]
        rows = np.stack([drawn_counts(each, self.references, self.sources) for each in systems], 1)
        measures = {
            "uncorrected_gleu": bootstrap(rows[:, 0], gleu),
            "gleu": bootstrap(rows[:, 1], gleu),
        }
        if measures["uncorrected_gleu"].value:
            measures["gleu_ratio"] = bootstrap(rows, lambda x: np.divide(gleu(x[1]), gleu(x[0])))
        if baseline is not None:
            measures["baseline_gleu"] = bootstrap(rows[:, 2], gleu)
            measures["gleu_drop"] = bootstrap(rows[:, 1:], lambda x: gleu(x[1]) - gleu(x[0]))
        return measures
