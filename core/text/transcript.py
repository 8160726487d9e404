"""An answer that must be read token by token: for stop strings, reasoning or tool calls."""

from headrace.core.requests import Finish, TextEvent
from headrace.core.text.answers import AnswerParser, Layout
from headrace.core.text.codec import TextCodec
from headrace.core.text.decoding import IncrementalDecoder
from headrace.core.text.specials import StandIns
from headrace.core.text.stops import StopScanner


def hidden_markers(codec: TextCodec, layout: Layout) -> frozenset[str]:
    """Those that are special tokens, which decoding drops."""
    return frozenset(each for each in layout.markers if each in codec.tokenizer.special_tokens)


class Transcript:
    """Owns the way from a token to the client: decoding, then stop strings, then the parser."""

    def __init__(
        self,
        codec: TextCodec,
        decoder: IncrementalDecoder,
        layout: Layout,
        stop_words: tuple[str, ...],
        *,
        streams: bool,
    ) -> None:
        hidden = hidden_markers(codec, layout)
        in_stops = {word: codec.spellings.found_in(word) for word in stop_words}
        self._stand_ins = StandIns(codec.tokenizer, set().union(*in_stops.values()), hidden)
        ways = (self._stand_ins.ways_to_write(word, found) for word, found in in_stops.items())
        self._stops = StopScanner(list(set().union(*ways)))
        self._has_stops = bool(stop_words)
        self._decoder = decoder
        self._marks = layout.marks
        self._closer = StopScanner([layout.marks.closer] if layout.marks else [])
        self.parser = AnswerParser(layout, streams=streams, hidden=hidden)
        self.reasoning_tokens = 0

    @property
    def cut_short(self) -> bool:
        return self._stops.stopped or self.parser.is_over

    @property
    def has_reasoned(self) -> bool:
        return self._closer.stopped

    @property
    def is_plain(self) -> bool:
        """Whether the decoder's text is all there is to the rest of the answer."""
        return self.parser.is_plain and not self._has_stops

    def add(self, token: int, *, may_stop: bool) -> None:
        piece = self._decoder.push(token) + self._stand_ins.by_token.get(token, "")
        was_reasoning = self.parser.is_reasoning
        self._parse(self._stops.push(piece, may_stop=may_stop))
        if self._marks and not self.has_reasoned and (was_reasoning or self.parser.is_reasoning):
            # The parser may lag, by what could be the start of a stop string.
            self._closer.push(self._stand_ins.with_markers(piece))
            self.reasoning_tokens += 1

    def end_reasoning(self) -> None:
        """The next token begins the answer, whether or not the model has closed its reasoning."""
        assert self._marks
        self._parse(self._stops.flush() + self._decoder.flush())
        if self.parser.is_reasoning:
            self.parser.read(self._marks.closer)

    def finish(self, finish: Finish) -> TextEvent:
        if not self.cut_short:
            self._parse(self._stops.push(self._decoder.flush()) + self._stops.flush())
        finish.reasoning_tokens = self.reasoning_tokens
        return self.parser.finish("", finish)

    def _parse(self, text: str) -> None:
        if self._stand_ins.by_token:
            is_plain = self.parser.is_plain
            text = self._stand_ins.removed(text) if is_plain else self._stand_ins.with_markers(text)
        self.parser.read(text)
