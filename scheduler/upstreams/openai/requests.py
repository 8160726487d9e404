"""A text request, as an OpenAI-compatible server takes and answers it."""

from typing import Any

from headrace.core.config.schema import Intent
from headrace.core.errors import Code, InvalidRequest, RequestError
from headrace.core.intents import chat_messages
from headrace.core.requests import Finish, FinishReason, TextEvent, TextRequest
from headrace.core.text.completion import DEFAULT_MAX_TOKENS
from headrace.scheduler.upstreams.openai.upstream import Json, OpenAiUpstream, parse_object


class OpenAiTextCall:
    """Gives pieces of text. Once it has given None, `finish` has the rest."""

    def __init__(
        self,
        upstream: OpenAiUpstream,
        model: str,
        request: TextRequest,
        intent: Intent | None,
        deadline_s: float,
    ) -> None:
        body = {"model": model} | _body(request, intent)
        self._call = upstream.post(
            "chat/completions" if "messages" in body else "completions", body, deadline_s
        )
        self.abandon = self._call.abandon
        self.tokens = 0
        self._reason: FinishReason = "stop"
        self._usage: Json = {}

    async def read(self) -> str | None:
        while events := await self._call.read():
            try:
                text = "".join(map(self._absorb, map(parse_object, events)))
            except (AttributeError, TypeError, KeyError):
                raise RequestError(
                    Code.INTERNAL, "the upstream's answer has the wrong shape"
                ) from None
            self.tokens = self._usage.get("completion_tokens", self.tokens)
            if text:
                return text
        return None

    def finish(self, text: str, input_estimate: int, output_estimate: int) -> TextEvent:
        """A count of zero is a count. Only one that is absent is estimated, and marked so."""
        counts = [self._usage.get(key) for key in ("prompt_tokens", "completion_tokens")]
        if all(isinstance(each, int) for each in counts):
            return TextEvent(text, Finish(self._reason, *counts))  # type: ignore[arg-type]
        return TextEvent(
            text, Finish(self._reason, input_estimate, output_estimate, estimated=True)
        )

    def _absorb(self, event: Json) -> str:
        self._usage = event.get("usage") or self._usage
        for choice in event.get("choices") or ():
            if choice.get("finish_reason") in ("length", "content_filter"):
                self._reason = choice["finish_reason"]
            text = text_of(choice)
            self.tokens += bool(text)
            return text
        return ""


def text_of(choice: Json) -> str:
    said = choice.get("delta") or choice.get("message") or {}
    return said.get("content") or choice.get("text") or ""


def _body(request: TextRequest, intent: Intent | None) -> Json:
    if request.bad_words or request.end_id is not None:
        name = "bad_words" if request.bad_words else "end_id"
        raise InvalidRequest(f"{name} is not supported by this model's upstream; leave it out")
    sampling, messages = request.sampling, chat_messages(request, intent)
    default = (intent and intent.max_tokens) or (None if request.messages else DEFAULT_MAX_TOKENS)
    # What is left out is neutral. The last three are not OpenAI's, so a server may refuse them.
    optional: dict[str, Any] = {
        "max_tokens": request.max_tokens or default,
        "stop": list(request.stop_words),
        "stream": request.stream,
        "stream_options": request.stream and {"include_usage": True},
        "top_p": sampling.top_p < 1 and sampling.top_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "top_k": not sampling.greedy and sampling.top_k,
        "min_tokens": request.min_tokens,
        "repetition_penalty": sampling.repetition_penalty != 1 and sampling.repetition_penalty,
    }
    body: Json = {"messages": messages} if messages else {"prompt": request.text}
    body |= (
        {"temperature": 0}
        if sampling.greedy
        else {"temperature": sampling.temperature, "seed": sampling.seed % 2**31}
    )
    return body | {key: value for key, value in optional.items() if value}
