"""Which tokens a sequence holds, for its penalties, kept up to date a token at a time."""

from array import array


class TokenCounts:
    """Repetition counts the prompt, as in transformers; the other two do not, as at OpenAI."""

    __slots__ = ("_counted", "_places", "counts", "ids")

    def __init__(self, prompt: list[int], answer_start: int, *, counts_prompt: bool) -> None:
        distinct = dict.fromkeys(prompt[:answer_start] if counts_prompt else ())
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
