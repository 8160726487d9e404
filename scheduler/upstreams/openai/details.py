"""What a reply holds beside its text: reasoning, calls of tools, and log probabilities."""

import secrets

from pydantic_core import to_json

from headrace.core.requests import CallDelta, ScoredToken, TextEvent
from headrace.scheduler.upstreams.openai.replies import Json


class Details:
    """Gathers them from one answer's events. Whatever its methods raise, the reply is malformed."""

    __slots__ = ("_begun", "_calls", "_count", "_logprobs", "_offset", "_reasoning")

    def __init__(self) -> None:
        self._reasoning = ""
        self._calls: list[CallDelta] = []
        self._logprobs: list[ScoredToken] = []
        self._begun: dict[int | None, tuple[str, int]] = {}
        """By the server's index of a call, its id and our own index."""
        self._count = self._offset = 0

    def __bool__(self) -> bool:
        return bool(self._reasoning or self._calls or self._logprobs)

    def take(self, text: str) -> TextEvent:
        """With all that has been added since the last time."""
        event = TextEvent(text, None, self._reasoning, self._calls, self._logprobs)
        self._reasoning, self._calls, self._logprobs = "", [], []
        return event

    def add(self, choice: Json, said: Json) -> None:
        self._reasoning += said.get("reasoning_content") or said.get("reasoning") or ""
        self.add_calls(said)
        scores = choice.get("logprobs") or {}
        if "tokens" in scores:
            self._add_scores_of_completion(scores)
        for entry in scores.get("content") or ():
            top = [_scored(each) for each in entry.get("top_logprobs") or ()]
            self._add_score(_scored(entry), top)

    def add_calls(self, said: Json) -> None:
        """Servers differ: some number no call, some give all one number, and some repeat its id."""
        for call in said.get("tool_calls") or ():
            function, key = call.get("function") or {}, call.get("index")
            arguments = function.get("arguments") or ""
            arguments = arguments if isinstance(arguments, str) else to_json(arguments).decode()
            known, given_id = self._begun.get(key), call.get("id")
            is_another = given_id != known[0] if known and given_id else key is None
            if known and not (is_another and function.get("name")):
                self._calls.append(CallDelta(known[1], arguments))
                continue
            call_id = str(given_id or f"call_{secrets.token_hex(12)}")
            self._begun[key] = call_id, self._count
            self._calls.append(CallDelta(self._count, arguments, call_id, str(function["name"])))
            self._count += 1

    def _add_scores_of_completion(self, scores: Json) -> None:
        texts = scores["tokens"]
        tops = scores.get("top_logprobs") or [None] * len(texts)
        for text, value, top in zip(texts, scores["token_logprobs"], tops, strict=True):
            likeliest = [_scored({"token": x, "logprob": y}) for x, y in (top or {}).items()]
            self._add_score(_scored({"token": text, "logprob": value}), likeliest)

    def _add_score(self, token: ScoredToken, top: list[ScoredToken]) -> None:
        token.offset, token.top = self._offset, top
        self._offset += len(token.text)
        self._logprobs.append(token)


def _scored(entry: Json) -> ScoredToken:
    text, value = str(entry["token"]), entry["logprob"]
    utf8 = bytes(list(entry["bytes"])) if entry.get("bytes") else text.encode()
    return ScoredToken(text, utf8, None if value is None else float(value))
