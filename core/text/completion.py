"""One request's way from text to tokens and back. The gateway and the router both run it."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Self

from headrace.core.config.schema import Intent
from headrace.core.intents import with_intent
from headrace.core.requests import Finish, FinishReason, TextEvent, TextRequest, TokenRequest
from headrace.core.text.answers import AnswerParser
from headrace.core.text.codec import TextCodec
from headrace.core.text.prompts import compose
from headrace.core.text.token_requests import end_ids, stop_words, token_request
from headrace.core.text.transcript import Transcript, hidden_markers

_PARSED_AT_ONCE = 512  # tokens, which take a few milliseconds


class Completion:
    """Send `remaining()` to an engine, and `feed` its tokens back. Do so again while it `goes_on`.

    Then `finish`. After a failure, `remaining()` also asks another replica for the rest.
    """

    def __init__(self, codec: TextCodec, request: TextRequest, intent: Intent | None) -> None:
        request = with_intent(request, intent)
        ends = end_ids(codec, request)
        self.codec = codec
        self._request = request
        self._prompt = prompt = compose(codec, request, intent)
        self._ends = frozenset(ends)
        self.echo = (request.text or codec.decode(request.prompt_ids)) if request.echo else ""
        self.guide = prompt.guide
        self.stop_words = stop_words(codec, request, prompt)
        self.whole_request = whole = token_request(codec, request, intent, prompt, ends)
        """All that is asked, even where it takes two calls."""
        self._limit = 0 if request.max_tokens == 0 else whole.max_tokens
        # The tokens must come as they are made if we may cut the answer short, or parse a long one.
        layout = prompt.layout
        is_long = whole.max_tokens > _PARSED_AT_ONCE
        if self.stop_words or (layout and (layout.only_one_call or is_long)):
            whole.stream = True
        self.token_request = whole
        """The first call to an engine."""
        if prompt.bridge:  # we must see whether the reasoning ends, and how
            stops = (tuple(prompt.bridge.closer), *((each,) for each in ends))
            self.token_request = replace(
                whole, guide=None, min_tokens=0, end_id=None, stop_sequences=stops
            )
        self._begin()

    def afresh(self) -> Self:
        """For another answer to the same prompt, which is not tokenized again."""
        fresh = copy.copy(self)
        fresh._begin()
        return fresh

    def _begin(self) -> None:
        request, prompt = self._request, self._prompt
        self._decoder = self.codec.decoder(continues_text=prompt.continues_text)
        self._transcript = None
        if prompt.layout or self.stop_words:
            self._transcript = Transcript(
                self.codec, self._decoder, prompt.layout, self.stop_words, streams=request.stream
            )
        self._unsent = [self.echo] if self.echo else []
        self._call = self.token_request
        self._made: list[int] = []
        """Since `_call` began."""
        self._is_reasoning_call = self._sees_ends = prompt.bridge is not None
        self._ended = False
        self._takes_no_more = False
        """From the call that is under way."""
        self._is_plain = False
        """Whether tokens that do not end the answer need only be decoded and sent."""
        self.output_tokens = 0

    @property
    def continues_text(self) -> bool:
        return self._prompt.continues_text

    @property
    def takes_two_calls(self) -> bool:
        return self._prompt.bridge is not None

    @property
    def needs_token_ids(self) -> bool:
        """A server that takes text would drop markers, and cannot go on from tokens or ban them."""
        if self.takes_two_calls or self.codec.generation.banned_sequences:
            return True
        layout = self._prompt.layout
        return layout is not None and bool(hidden_markers(self.codec, layout))

    def prompt_text(self, *, with_opening: bool) -> str:
        """For a server that tokenizes by itself. `with_opening` is false if it adds BOS."""
        return self.codec.as_text(self._prompt.marked, with_opening=with_opening)

    def parser(self) -> AnswerParser | None:
        """For an answer that comes as text. None if there is nothing to parse."""
        if (layout := self._prompt.layout) is None:
            return None
        return AnswerParser(layout, streams=self._request.stream, hidden=frozenset())

    def remaining(self) -> TokenRequest:
        """What an engine must be asked now. Nothing more may be fed from an earlier call."""
        if self._is_reasoning_call and self.goes_on:
            self._begin_guided_call()
        call, made = self._call, self._made
        if not self.output_tokens:
            return call
        return replace(
            call,
            prompt=call.prompt + made,
            answered_tokens=len(made),
            max_tokens=call.max_tokens - self.output_tokens,
            min_tokens=max(0, call.min_tokens - self.output_tokens),
            prompt_logprobs=None,
        )

    def showing_its_end(self, asked: TokenRequest) -> TokenRequest:
        """For an engine whose context is unknown, and which would cut an answer there in silence.

        TensorRT-LLM keeps `end_id` out of its output, but not a stop sequence. With the end token
        as one of those, an answer that ends without it was cut. `min_tokens` needs an `end_id`.
        """
        if asked.min_tokens and asked.end_id is not None:
            return asked
        self._sees_ends = True
        if asked.end_id is None:
            return asked
        return replace(asked, end_id=None, stop_sequences=((asked.end_id,), *asked.stop_sequences))

    @property
    def cut_short(self) -> bool:
        """We ended the answer, so the engine is still going and must be stopped."""
        return self._transcript is not None and self._transcript.cut_short

    @property
    def goes_on(self) -> bool:
        """The reasoning is over, and the guided answer is yet to be asked for."""
        if not (self._is_reasoning_call and self._transcript):
            return False
        is_over = self._ended or self._transcript.has_reasoned
        return is_over and not (self.cut_short or self._at_limit)

    @property
    def done(self) -> bool:
        return (self._ended and not self.goes_on) or self.cut_short or self._at_limit

    @property
    def _at_limit(self) -> bool:
        return self.output_tokens >= self.whole_request.max_tokens

    def feed(self, tokens: Sequence[int]) -> TextEvent | None:
        """Take the next tokens, and give what the client should be sent now, if anything."""
        left = self._limit - self.output_tokens
        if self._is_plain and len(tokens) < left and self._ends.isdisjoint(tokens):
            self.output_tokens += len(tokens)
            self._made += tokens
            text = self._decoder.add(tokens[0]) if len(tokens) == 1 else self._decoder.push(*tokens)
            return TextEvent(text) if text else None
        if self._takes_no_more:
            return None
        if not self._limit:  # only the prompt was wanted
            self._ended = self._takes_no_more = True
            return None
        transcript = self._transcript
        if transcript:
            self._read_each(transcript, tokens[:left])
        else:
            self._read_all(tokens[:left])
        self._takes_no_more = self._takes_no_more or self._ended or len(tokens) >= left
        if not self._request.stream:
            return None
        self._is_plain = not self._takes_no_more and (transcript is None or transcript.is_plain)
        if self._takes_no_more and self.done:
            return None
        event = transcript.take() if transcript else None
        if self._unsent:
            event = event or TextEvent("")
            event.text = self._with_unsent(event.text)
        return event if event and (event.text or event.reasoning or event.calls) else None

    def _read_all(self, tokens: Sequence[int]) -> None:
        if not self._ends.isdisjoint(tokens):
            tokens, self._ended = list(takewhile(lambda each: each not in self._ends, tokens)), True
        self.output_tokens += len(tokens)
        self._made += tokens
        self._unsent.append(self._decoder.push(*tokens))

    def _read_each(self, transcript: Transcript, tokens: Sequence[int]) -> None:
        """As in vLLM, a stop string counts only if it ends in a token past `min_tokens`."""
        for token in tokens:
            if token in self._ends:
                self._ended = True
                return
            self.output_tokens += 1
            self._made.append(token)
            transcript.add(token, may_stop=self.output_tokens > self.whole_request.min_tokens)
            if transcript.cut_short or (self._is_reasoning_call and transcript.has_reasoned):
                self._takes_no_more = True
                return

    def _begin_guided_call(self) -> None:
        bridge, transcript = self._prompt.bridge, self._transcript
        assert bridge
        assert transcript
        closer = [] if transcript.has_reasoned else bridge.closer
        transcript.end_reasoning()
        prompt = self.whole_request.prompt + self._made + closer + bridge.lead_in
        sampling = self.whole_request.sampling.after(self.output_tokens)
        self._call, self._made = replace(self.whole_request, prompt=prompt, sampling=sampling), []
        self._is_reasoning_call = self._sees_ends = self._ended = self._takes_no_more = False

    @property
    def finish_reason(self) -> FinishReason:
        """Engines give none. One that ends short of a limit that we know has met its end token."""
        is_long_enough = self.guide or self.output_tokens >= self.whole_request.min_tokens
        may_have_ended = is_long_enough and not self._sees_ends
        is_cut = self.output_tokens >= self._limit or not (self._ended or may_have_ended)
        if is_cut and not self.cut_short:
            return "length"
        return "tool_calls" if self._transcript and self._transcript.has_calls else "stop"

    def finish(self) -> TextEvent:
        finish = Finish(self.finish_reason, len(self.whole_request.prompt), self.output_tokens)
        if self._transcript is None:
            return TextEvent(self._with_unsent(self._decoder.flush()), finish)
        event = self._transcript.finish(finish)
        event.text = self._with_unsent(event.text)
        return event

    def _with_unsent(self, text: str) -> str:
        text = "".join(self._unsent) + text
        self._unsent.clear()
        return text
