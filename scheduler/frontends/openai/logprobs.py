"""Log probabilities, in the shape of a chat's and in that of a completion's."""

import itertools
from collections.abc import Callable, Iterable

from headrace.core.requests import ScoredToken
from headrace.scheduler.frontends.exchange import Json, write_json
from headrace.scheduler.frontends.steps import Steps

Shape = Callable[[list[ScoredToken]], dict[str, list[object]]]

_LOWEST = -9999.0  # JSON has no infinity, and OpenAI writes this for it
_TOKENS_IN_A_STEP = 16


def of_chat(tokens: list[ScoredToken]) -> dict[str, list[object]]:
    def entry(token: ScoredToken) -> Json:
        return {"token": token.text, "logprob": _finite(token.logprob), "bytes": list(token.utf8)}

    return {"content": [entry(each) | {"top_logprobs": [*map(entry, each.top)]} for each in tokens]}


def of_completion(tokens: list[ScoredToken]) -> dict[str, list[object]]:
    return {
        "tokens": [each.text for each in tokens],
        "token_logprobs": [_finite(each.logprob) for each in tokens],
        "top_logprobs": list(map(_likeliest, tokens)),
        "text_offset": [each.offset for each in tokens],
    }


def written(tokens: Iterable[ScoredToken], shape: Shape) -> Steps[bytes]:
    """The JSON of a whole answer's, which may be megabytes."""
    columns: dict[str, list[bytes]] = {name: [] for name in shape([])}
    left = iter(tokens)
    while batch := list(itertools.islice(left, _TOKENS_IN_A_STEP)):
        for name, values in shape(batch).items():
            columns[name].append(write_json(values)[1:-1])
            yield len(columns[name][-1])
    fields = (b'"%b":[%b]' % (name.encode(), b",".join(each)) for name, each in columns.items())
    return b"{%b}" % b",".join(fields)


def _likeliest(token: ScoredToken) -> Json | None:
    """As at OpenAI, the chosen token is always among them."""
    if token.logprob is None:
        return None
    found: Json = {}
    for each in (*token.top, token):
        found.setdefault(each.text, _finite(each.logprob))
    return found


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _LOWEST else _LOWEST
