"""An answer as a response: its items, and the events that build them up."""

import time
from dataclasses import dataclass, field

from headrace.core.requests import CallDelta, Finish, TextEvent
from headrace.scheduler.frontends.exchange import Json, json_event, write_json

_DEFAULTS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": {"effort": None, "summary": None},
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
    "truncation": "disabled",
}
"""The fields that a response repeats from its request."""
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
_TEXTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
}


@dataclass(slots=True)
class _Item:
    kind: str
    id: str
    index: int
    call: CallDelta | None
    texts: list[str] = field(default_factory=list)
    status: str = "in_progress"

    @property
    def place(self) -> Json:
        place = {"item_id": self.id, "output_index": self.index}
        return place if self.call else place | {"content_index": 0}

    @property
    def part(self) -> Json:
        part: Json = {"type": _TEXTS[self.kind], "text": "".join(self.texts)}
        return part | {"annotations": []} if self.kind == "message" else part

    def written(self, *, with_content: bool = True) -> Json:
        item: Json = {"id": self.id, "type": self.kind, "status": self.status}
        if call := self.call:
            return item | {"call_id": call.id, "name": call.name, "arguments": "".join(self.texts)}
        item["content"] = [self.part] if with_content else []
        more: Json = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return item | more


class ResponseShape:
    """Owns the items so far, since a stream's last event repeats them all."""

    def __init__(self, body: Json, request_id: str) -> None:
        self._request_id = request_id
        self._response: Json = {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body["model"],
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            **{
                key: each if body.get(key) is None else body[key] for key, each in _DEFAULTS.items()
            },
        }
        self._streams = bool(body.get("stream"))
        self._items: list[_Item] = []
        self._calls: dict[int, _Item] = {}
        self._events: list[bytes] = []
        self._sequence = 0

    def events(self, pieces: list[TextEvent]) -> bytes:
        if not self._sequence:
            self._say("response.created", response=self._written())
            self._say("response.in_progress", response=self._written())
        self.keep(pieces)
        return self._take_events()

    def keep(self, pieces: list[TextEvent]) -> None:
        for piece in pieces:
            if piece.reasoning:
                self._extend(self._current("reasoning"), piece.reasoning)
            if piece.text:
                self._extend(self._current("message"), piece.text)
            for call in piece.calls:
                if call.index not in self._calls:
                    self._calls[call.index] = self._open("function_call", call)
                if call.arguments:
                    self._extend(self._calls[call.index], call.arguments)
            if piece.finish:
                self._finish(piece.finish)

    def whole(self) -> list[bytes]:
        return [write_json(self._written())]

    def failed(self, body: Json) -> bytes:
        """OpenAI's client raises at the first of these events, and others wait for the second."""
        error = body["error"]
        self._say("error", **{key: error[key] for key in ("code", "message", "param")}, error=error)
        self._response["status"] = "failed"
        self._response["error"] = {"code": "server_error", "message": error["message"]}
        self._say("response.failed", response=self._written())
        return self._take_events()

    def _current(self, kind: str) -> _Item:
        return self._items[-1] if self._items and self._items[-1].kind == kind else self._open(kind)

    def _open(self, kind: str, call: CallDelta | None = None) -> _Item:
        """A call stays open to the end, since a server may mix the pieces of several."""
        if self._items and not self._items[-1].call:
            self._close(self._items[-1], "completed")
        index = len(self._items)
        self._items.append(item := _Item(kind, self._id_of(kind, index), index, call))
        written = item.written(with_content=False)
        self._say("response.output_item.added", output_index=index, item=written)
        if not call:
            self._say("response.content_part.added", **item.place, part=item.part)
        return item

    def _id_of(self, kind: str, index: int) -> str:
        return f"{_PREFIXES[kind]}_{self._request_id}_{index}"

    def _extend(self, item: _Item, text: str) -> None:
        item.texts.append(text)
        self._say_of_text(item, "delta", delta=text)

    def _close(self, item: _Item, status: str) -> None:
        item.status, text = status, "".join(item.texts)
        if item.call:
            self._say_of_text(item, "done", name=item.call.name, arguments=text)
        else:
            self._say_of_text(item, "done", text=text)
            self._say("response.content_part.done", **item.place, part=item.part)
        self._say("response.output_item.done", output_index=item.index, item=item.written())

    def _finish(self, finish: Finish) -> None:
        cause = _INCOMPLETE.get(finish.reason)
        status = "incomplete" if cause else "completed"
        if not self._items:
            self._open("message")
        for item in self._items:
            if item.status == "in_progress":
                self._close(item, status if item is self._items[-1] else "completed")
        details = {"reason": cause} if cause else None
        self._response |= {"status": status, "incomplete_details": details, "usage": _usage(finish)}
        self._say(f"response.{status}", response=self._written())

    def _written(self) -> Json:
        return self._response | {"output": [each.written() for each in self._items]}

    def _say_of_text(self, item: _Item, step: str, **fields: object) -> None:
        if item.kind == "message":
            fields["logprobs"] = []
        self._say(f"response.{_TEXTS[item.kind]}.{step}", **item.place, **fields)

    def _say(self, kind: str, **fields: object) -> None:
        if self._streams:
            event = {"type": kind, "sequence_number": self._sequence, **fields}
            self._events.append(b"event: %b\n%b" % (kind.encode(), json_event(event)))
            self._sequence += 1

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _usage(finish: Finish) -> Json:
    """Engines do not say how much of a prompt was cached."""
    usage = {
        "input_tokens": finish.input_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": finish.output_tokens,
        "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
        "total_tokens": finish.input_tokens + finish.output_tokens,
    }
    return usage | {"estimated": True} if finish.estimated else usage
