"""Reaching the cluster that this process runs in, or that KUBECONFIG names."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx2
import lightkube

from headrace.core.errors import SetupError

FAILURES = (httpx2.HTTPError, OSError, lightkube.ConfigError)


def chart_name(part: str) -> str:
    """What the chart calls one of its objects."""
    return f"{os.environ.get('HEADRACE_RELEASE', 'headrace')}-{part}"


@asynccontextmanager
async def connect() -> AsyncIterator[lightkube.AsyncClient]:
    try:
        client = lightkube.AsyncClient()
    except lightkube.ConfigError as error:
        raise SetupError(
            f"the config has a kubernetes pool, and there is no cluster: {error}"
        ) from None
    try:
        yield client
    finally:
        await client.close()


def explain(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
