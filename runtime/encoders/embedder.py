"""A sentence encoder: texts in, vectors out."""

from collections.abc import Sequence
from dataclasses import replace

from headrace.core.config.models import EmbeddingModel, Encoder
from headrace.core.contracts.encoders import Options
from headrace.core.errors import InvalidRequest
from headrace.runtime.encoders.folders import fetch_runnable
from headrace.runtime.encoders.graph import Vectors
from headrace.runtime.encoders.modules import Modules, unit
from headrace.runtime.encoders.tokenizing import Row, RowTokenizer


class SentenceEncoder:
    def __init__(self, settings: Encoder) -> None:
        model = fetch_runnable(settings)
        normalizes = model.layers[-1].kind == "Normalize" if model.layers else not model.has_modules
        self._truncates = isinstance(settings, EmbeddingModel) and settings.truncate
        asked = settings.normalize if isinstance(settings, EmbeddingModel) else None
        self._is_unit = normalizes if asked is None else asked
        # sentence-transformers does not scale a vector again once truncate_dim has cut it.
        self._scales_all = self._is_unit and (asked or not model.has_modules)
        if normalizes and not self._is_unit:
            model = replace(model, layers=model.layers[:-1])
        self._dimensions = model.dimensions
        self._tokenizer = RowTokenizer(model)
        self._modules = Modules(model, settings.file, model.poolings_for(settings))

    def tokenize(self, texts: Sequence[str], options: Options, first_index: int = 0) -> list[Row]:
        if (asked := options.dimensions) and asked > self._modules.width:
            raise InvalidRequest(f"dimensions is {asked}, and the model has {self._modules.width}")
        return self._tokenizer.of_texts(texts, options.or_else(self._truncates), first_index)

    def run(self, rows: Sequence[Row]) -> Vectors:
        """At the model's full width, for `shortened`."""
        return self._modules.run(rows)

    def shortened(self, vectors: Vectors, dimensions: int | None) -> Vectors:
        """As with OpenAI, a unit vector is still one after `dimensions` has cut it."""
        kept = vectors[:, : dimensions or self._dimensions]
        return unit(kept) if self._scales_all or (dimensions and self._is_unit) else kept

    def embed(self, texts: Sequence[str], options: Options) -> Vectors:
        return self.shortened(self.run(self.tokenize(texts, options)), options.dimensions)

    def directions(self, texts: Sequence[str]) -> Vectors:
        """A unit vector for each text, of as much of it as the model takes."""
        return unit(self.embed(texts, Options(truncate=True)))
