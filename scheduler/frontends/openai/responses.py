"""The answers that the gateway writes itself, in OpenAI's shapes."""

import time

from headrace.core.requests import Finish, TextEvent
from headrace.scheduler.frontends.exchange import Json, write_json
from headrace.scheduler.pipeline.operation import Operation
from headrace.scheduler.upstreams.openai.requests import COMPLETIONS, OpenAiRequest


class TextShape:
    """One answer, in the shape of a chat's or of a completion's."""

    def __init__(
        self, request: OpenAiRequest, request_id: str, operation: Operation[TextEvent]
    ) -> None:
        self._operation = operation
        self._is_chat = request.path != COMPLETIONS
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{request_id}",
            "created": int(time.time()),
            "model": request.body["model"],
        }
        self._role = {"role": "assistant"}
        self._shows_usage = (request.body.get("stream_options") or {}).get("include_usage")

    def part(self, answer: TextEvent) -> bytes:
        """All of an answer that does not stream."""
        assert answer.finish
        self._sign()
        choice = self._choice(answer, {"message": self._role | {"content": answer.text}})
        return write_json(self._wrapped("chat.completion", [choice]) | _usage(answer.finish))

    def chunks(self, piece: TextEvent) -> list[Json]:
        if piece.finish:
            self._sign()
        said, self._role = {"delta": self._role | {"content": piece.text}}, {}
        chunks = [self._wrapped("chat.completion.chunk", [self._choice(piece, said)])]
        if piece.finish and self._shows_usage:
            chunks.append(self._wrapped("chat.completion.chunk", []) | _usage(piece.finish))
        return chunks

    def _sign(self) -> None:
        """Only the end of a stream names its build, which spares each token the bytes."""
        if (origin := self._operation.origin) and origin.build:
            self._head["system_fingerprint"] = origin.build

    def _choice(self, piece: TextEvent, said: Json) -> Json:
        return {
            "index": 0,
            **(said if self._is_chat else {"text": piece.text}),
            "logprobs": None,
            "finish_reason": piece.finish.reason if piece.finish else None,
        }

    def _wrapped(self, kind: str, choices: list[Json]) -> Json:
        kind = kind if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices}


def described(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "headrace"}


def _usage(finish: Finish) -> Json:
    usage = {
        "prompt_tokens": finish.input_tokens,
        "completion_tokens": finish.output_tokens,
        "total_tokens": finish.input_tokens + finish.output_tokens,
    }
    return {"usage": usage | ({"estimated": True} if finish.estimated else {})}
