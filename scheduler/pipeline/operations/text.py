"""One text request's answer, from whichever kind of replica takes it, and across a break."""

import time
from collections.abc import Sequence
from dataclasses import replace

from headrace.core.config.schema import Intent
from headrace.core.requests import TextEvent, TextRequest
from headrace.core.text.completion import Completion
from headrace.scheduler.fleet.replica import HostedModel
from headrace.scheduler.policy.jobs import Job, prefix_hashes
from headrace.scheduler.upstreams.calls import Call
from headrace.scheduler.upstreams.openai.requests import OpenAiTextCall

CHARS_PER_TOKEN = 4
"""For weighing a text that the gateway does not tokenize."""

Piece = Sequence[int] | str


class Answer:
    def __init__(
        self,
        request: TextRequest,
        intent: Intent | None,
        completion: Completion | None,
        job: Job,
        salt: str,
    ) -> None:
        """There is no `completion` for a model that only OpenAI-compatible servers serve."""
        self._request = request
        self._intent = intent
        self._completion = completion
        self._job = job
        self._salt = salt
        self._tokens: list[int] = []
        self._texts = [request.text] if request.echo else []
        self._chars = 0

    @property
    def output_tokens(self) -> int:
        return len(self._tokens) or -(-self._chars // CHARS_PER_TOKEN)

    @property
    def cut_short(self) -> bool:
        return bool(self._completion and self._completion.cut_short)

    def start(self, host: HostedModel) -> Call[Piece]:
        deadline_s = self._job.deadline_s
        if host.speaks_openai or self._completion is None:
            return OpenAiTextCall(host.openai, host.name, self._request, self._intent, deadline_s)
        asked = self._completion.token_request
        if made := len(self._tokens):
            asked = replace(
                asked,
                prompt=asked.prompt + self._tokens,
                max_tokens=max(1, asked.max_tokens - made),
                min_tokens=max(0, asked.min_tokens - made),
                # The same seed would repeat the draws that began the answer.
                sampling=replace(asked.sampling, seed=(asked.sampling.seed + made) % 2**64),
            )
        if not host.streams or (self._salt and host.takes_salt):
            asked = replace(
                asked, stream=asked.stream and host.streams, cache_salt=self._salt * host.takes_salt
            )
        return host.triton.tokens(host.name, asked, deadline_s)

    def take(self, piece: Piece) -> TextEvent | None:
        """Give what the client should be sent now, if anything."""
        if not isinstance(piece, str):
            assert self._completion
            self._tokens += piece
            return self._completion.feed(piece)
        self._chars += len(piece)
        self._texts.append(piece)
        return TextEvent(self._unsent()) if self._request.stream else None

    def finish(self, call: Call[Piece]) -> TextEvent:
        if isinstance(call, OpenAiTextCall):
            return call.finish(self._unsent(), self._job.prompt_tokens, self.output_tokens)
        assert self._completion
        return self._completion.finish()

    def resume(self) -> Job | None:
        """An engine would take the tokens so far for prompt, which these settings treat apart."""
        if self._completion is None or not self._tokens:
            return None
        asked = self._completion.token_request
        sampling = asked.sampling
        if (
            sampling.presence_penalty
            or sampling.frequency_penalty
            or any(len(each) > 1 for each in asked.banned_sequences)
        ):
            return None
        prompt = asked.prompt + self._tokens
        return replace(
            self._job,
            arrived_s=time.monotonic(),
            prompt_tokens=len(prompt),
            prefix=prefix_hashes(prompt, self._salt),
            needs_tokens=True,
        )

    def _unsent(self) -> str:
        text, self._texts = "".join(self._texts), []
        return text
