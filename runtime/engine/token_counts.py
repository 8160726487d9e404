"""Which tokens a sequence holds, for its penalties, kept up to date a token at a time."""

from array import array

from headrace.core.requests import TokenRequest


class TokenCounts:
    """Repetition counts the prompt, as in transformers; the other two do not, as at OpenAI."""

    __slots__ = ("_counted", "_places", "counts", "ids", "penalties")

    def __init__(self, request: TokenRequest) -> None:
        sampling, answer_start = request.sampling, len(request.prompt) - request.answered_tokens
        penalties = (
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
        )
        self.penalties = array("d", penalties)
        distinct = dict.fromkeys(request.prompt[:answer_start] if penalties[0] != 1 else ())
        self.ids = array("i", distinct)
        self.counts = array("i", bytes(self.ids.itemsize * len(distinct)))
        """How often each of `ids` is in the answer."""
        self._places = dict(zip(distinct, range(len(distinct)), strict=True))
        self._counted = answer_start

    def catch_up(self, tokens: list[int]) -> None:
        for token in tokens[self._counted :]:
            if (place := self._places.get(token)) is None:
                self._places[token] = len(self.ids)
                self.ids.append(token)
                self.counts.append(1)
            else:
                self.counts[place] += 1
        self._counted = len(tokens)
