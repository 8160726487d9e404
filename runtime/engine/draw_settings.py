"""A request's settings for `drawing.py`, packed once, so that a step only joins bytes."""

import numpy as np

from headrace.core.requests import TokenRequest

MOST_TRIES = 16

DRAW_SETTINGS = np.dtype(
    [
        *((name, np.float64) for name in ("coldness", "min_p", "top_k", "top_p")),
        *((name, np.int64) for name in ("kind", "tries", "answered")),
        ("seed", np.uint64),
    ]
)
"""`coldness` is 1 / temperature. Rows of one `kind` are drawn together, at the dearest's cost."""

_SMALL_TOP_K = 128
_MOST_TOP_K = 1 << 24
# A logit times either must stay within float32.
_LEAST_TEMPERATURE = 1e-6
_MOST_TEMPERATURE = 1e30


def pack(request: TokenRequest) -> bytes:
    sampling = request.sampling
    temperature = min(max(sampling.temperature, _LEAST_TEMPERATURE), _MOST_TEMPERATURE)
    top_k = min(sampling.top_k, _MOST_TOP_K)
    tries = 0 if top_k else _tries(sampling.top_p)
    kind = tries or MOST_TRIES + 1 + (top_k > 0) + (top_k > _SMALL_TOP_K)
    cuts = (sampling.min_p, top_k, sampling.top_p)
    values = (1 / temperature, *cuts, kind, tries, request.answered_tokens, sampling.seed % 2**64)
    return np.array(values, DRAW_SETTINGS).tobytes()


def _tries(top_p: float) -> int:
    """The tries that fail follow a Poisson law with the mean -ln(top_p), at worst."""
    if top_p == 1:
        return 0
    if top_p > 0.79:
        return 4
    return 7 if top_p > 0.4 else MOST_TRIES
