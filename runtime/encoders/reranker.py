"""A cross-encoder: a query and documents in, a score for each document out."""

from collections.abc import Sequence

from headrace.core.config.models import CrossEncoder
from headrace.core.contracts.encoders import Options
from headrace.core.errors import SetupError
from headrace.runtime.encoders.folders import fetch_runnable
from headrace.runtime.encoders.graph import Vectors
from headrace.runtime.encoders.modules import Modules, activation
from headrace.runtime.encoders.tokenizing import Row, RowTokenizer


class PairScorer:
    def __init__(self, settings: CrossEncoder) -> None:
        model = fetch_runnable(settings)
        self._truncates = settings.truncate
        self._activate = activation(model.activation, settings.source)
        self._tokenizer = RowTokenizer(model)
        self._modules = Modules(model, settings.file, model.poolings)
        if (width := self._modules.width) != 1:
            raise SetupError(
                f"{settings.source} gives {width} scores, and a reranker must give one"
            )

    def tokenize(
        self, query: str, documents: Sequence[str], options: Options, first_index: int = 0
    ) -> list[Row]:
        options = options.or_else(self._truncates)
        return self._tokenizer.of_pairs(query, documents, options, first_index)

    def run(self, rows: Sequence[Row]) -> Vectors:
        return self._activate(self._modules.run(rows))[:, 0]

    def score(self, query: str, documents: Sequence[str], options: Options) -> Vectors:
        return self.run(self.tokenize(query, documents, options))
