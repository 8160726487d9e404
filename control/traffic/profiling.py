"""Measuring a server's step times, as a profile for the simulator."""

import asyncio
import time
from random import Random

import numpy as np

from headrace.control.simulation.profiles import Profile
from headrace.control.traffic.targets import Failed, Target, prompt_for
from headrace.control.traffic.workloads import Request
from headrace.core.errors import SetupError

_SHORT_TOKENS = 16
_ANSWER_TOKENS = 48
_BATCHES = (1, 8, 32)


async def measure_profile(target: Target, longest: int, replicas: int, kv_tokens: int) -> Profile:
    """Lone prompts of rising length give prefill; batches of short and long ones give the rest."""
    lengths = [max(_SHORT_TOKENS, longest * eighths // 8) for eighths in (0, 1, 2, 4, 6, 8)]
    firsts_ms = [(await _token_times(target, each, 1))[0] * 1000 for each in lengths * 2]
    _, per_token, per_square = _fit([[1, each, each**2] for each in lengths * 2], firsts_ms)

    rows, steps_ms = [], []
    for batch in _BATCHES:
        for prompt_tokens in (_SHORT_TOKENS, lengths[-3]):
            asked = (
                _token_times(target, prompt_tokens, _ANSWER_TOKENS) for _ in range(batch * replicas)
            )
            gaps = np.concatenate([np.diff(each) for each in await asyncio.gather(*asked)])
            if not len(gaps):
                raise SetupError("the server sent each answer whole, so its steps cannot be timed")
            rows.append([1, batch, batch * (prompt_tokens + _ANSWER_TOKENS // 2)])
            steps_ms.append(float(np.median(gaps)) * 1000)
    base, per_sequence, per_kv_token = _fit(rows, steps_ms)
    return Profile(
        base or min(steps_ms), per_token, per_sequence, per_kv_token, per_square, kv_tokens
    )


async def _token_times(target: Target, prompt_tokens: int, output_tokens: int) -> list[float]:
    request, times = Request(0, prompt_tokens, output_tokens), []
    prompt, started_s = prompt_for(request, Random()), time.monotonic()
    try:
        await target.ask(prompt, request, lambda: times.append(time.monotonic() - started_s))
    except Failed as failure:
        raise SetupError(f"a request for the profile failed: {': '.join(failure.args)}") from None
    return times or [time.monotonic() - started_s]


def _fit(rows: list[list[int]], times: list[float]) -> list[float]:
    """Least squares, less any term that comes out negative, which is noise."""
    terms = np.array(rows, float)
    while (rates := np.linalg.lstsq(terms, times, rcond=None)[0]).min() < -1e-15:
        terms[:, rates.argmin()] = 0
    return [max(0.0, float(rate)) for rate in rates]
