"""An answer that must be read token by token: for stop strings, reasoning or tool calls."""

from headrace.core.requests import Finish, TextEvent
from headrace.core.text.answers import AnswerParser, Layout
from headrace.core.text.codec import TextCodec
from headrace.core.text.decoding import IncrementalDecoder
from headrace.core.text.specials import StandIns
from headrace.core.text.stops import StopScanner


def hidden_markers(codec: TextCodec, layout: Layout | None) -> frozenset[str]:
    """Those that are special tokens, which decoding drops."""
    return frozenset(codec.tokenizer.special_tokens.keys() & layout.markers if layout else ())


class Transcript:
    """Owns the way from a token to the client: decoding, then stop strings, then any parser."""

    def __init__(
        self,
        codec: TextCodec,
        decoder: IncrementalDecoder,
        layout: Layout | None,
        stop_words: tuple[str, ...],
        *,
        streams: bool,
    ) -> None:
        hidden = hidden_markers(codec, layout)
        in_stops = {word: codec.spellings.found_in(word) for word in stop_words}
        self._stand_ins = None
        if hidden or any(in_stops.values()):
            self._stand_ins = StandIns(codec.tokenizer, set().union(*in_stops.values()), hidden)
            stop_words += tuple(
                self._stand_ins.put_in(*each) for each in in_stops.items() if each[1]
            )
        self._stops = StopScanner(stop_words)
        self._has_stops = bool(stop_words)
        self._decoder = decoder
        self._parser = AnswerParser(layout, streams=streams, hidden=hidden) if layout else None
        self._unparsed: list[str] = []
        self._marks = layout.marks if layout else None
        # The parser may lag behind the end of the reasoning, by what could begin a stop string.
        self._closer = StopScanner([self._marks.closer]) if self._marks else None
        self._reasoning_tokens = 0
        self.has_reasoned = False
        self.cut_short = False

    @property
    def has_calls(self) -> bool:
        return bool(self._parser and self._parser.has_calls)

    @property
    def is_plain(self) -> bool:
        """Whether the decoder's text is all there is to the rest of the answer."""
        return not self._has_stops and (self._parser is None or self._parser.is_plain)

    def add(self, token: int, *, may_stop: bool) -> None:
        piece, parser = self._decoder.add(token), self._parser
        if self._stand_ins:
            piece += self._stand_ins.by_token.get(token, "")
        was_reasoning = parser and parser.is_reasoning
        self._pass_on(self._stops.push(piece, may_stop=may_stop))
        self.cut_short = self._stops.stopped or (parser is not None and parser.is_over)
        if (
            parser
            and self._closer
            and not self.has_reasoned
            and (was_reasoning or parser.is_reasoning)
        ):
            self._closer.push(self._stand_ins.with_markers(piece) if self._stand_ins else piece)
            self.has_reasoned = self._closer.stopped
            self._reasoning_tokens += 1

    def take(self) -> TextEvent | None:
        """What a client that streams should be sent now."""
        return self._parser.take() if self._parser else TextEvent(self._take_unparsed())

    def end_reasoning(self) -> None:
        """The next token begins the answer, whether or not the model has closed its reasoning."""
        assert self._marks
        assert self._parser
        self._pass_on(self._stops.flush() + self._decoder.flush())
        if self._parser.is_reasoning:
            self._parser.read(self._marks.closer)

    def finish(self, finish: Finish) -> TextEvent:
        if not self.cut_short:
            self._pass_on(self._stops.push(self._decoder.flush()) + self._stops.flush())
        if self._parser is None:
            return TextEvent(self._take_unparsed(), finish)
        finish.reasoning_tokens = self._reasoning_tokens
        return self._parser.finish("", finish)

    def _pass_on(self, text: str) -> None:
        parser = self._parser
        if stand_ins := self._stand_ins:
            needs_markers = parser and not parser.is_plain
            text = stand_ins.with_markers(text) if needs_markers else stand_ins.removed(text)
        if parser:
            parser.read(text)
        else:
            self._unparsed.append(text)

    def _take_unparsed(self) -> str:
        text = "".join(self._unparsed)
        self._unparsed.clear()
        return text
