"""Scoring a model that a Triton server or a gateway is serving.

A served model gives tokens and no probabilities. So it is asked for one token after each of many
starts of the texts, which is enough for accuracy and agreement.
"""

import asyncio
import time
from collections.abc import Sequence

import numpy as np

from headrace.builders.quality.report import Measures, mean
from headrace.builders.quality.scores import Scores, Windows
from headrace.core.errors import RequestError, SetupError
from headrace.core.requests import TokenRequest
from headrace.scheduler.upstreams.triton.client import TritonClient

_AT_ONCE = 32
_TIMEOUT_S = 600
_STRIDE_TOKENS = 8
_ENOUGH_POSITIONS = 200
_MAX_POSITIONS = 1024


async def generate(address: str, model: str, requests: Sequence[TokenRequest]) -> list[list[int]]:
    client = TritonClient.to_gateway(address)
    places = asyncio.Semaphore(_AT_ONCE)

    async def answer(request: TokenRequest) -> list[int]:
        async with places:
            return await client.generate(model, request, time.monotonic() + _TIMEOUT_S)

    try:
        async with asyncio.TaskGroup() as group:
            answers = [group.create_task(answer(request)) for request in requests]
    except* RequestError as failed:
        raise SetupError(f"{model} at {address} failed: {failed.exceptions[0]}") from None
    finally:
        await client.close()
    return [each.result() for each in answers]


async def served_measures(
    address: str, model: str, windows: Windows, baseline: Scores | None, longest: int
) -> Measures:
    places = [(index, end) for index, each in enumerate(windows) for end in range(1, len(each))]
    stride = max(
        1, min(_STRIDE_TOKENS, len(places) // _ENOUGH_POSITIONS), -(-len(places) // _MAX_POSITIONS)
    )
    # Shortest first, so that a longer start finds the shorter one in the prefix cache.
    fitting = [at for at in range(stride - 1, len(places), stride) if places[at][1] <= longest]
    chosen = sorted(fitting or [0], key=lambda at: places[at][1])
    asked = [places[at] for at in chosen]
    requests = [TokenRequest(windows[index][:end], max_tokens=1) for index, end in asked]
    answers = np.array([[*each, -1][0] for each in await generate(address, model, requests)])

    owners = np.unique([index for index, _ in asked], return_inverse=True)[1]
    expected = {"accuracy": np.array([windows[index][end] for index, end in asked])}
    if baseline:
        expected["agreement"] = baseline.top_ids[chosen, 0]
    return {
        name: mean(np.bincount(owners, answers == tokens), np.bincount(owners))
        for name, tokens in expected.items()
    }
