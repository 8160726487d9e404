"""Waiting for a condition. The limits only end a test that has already failed."""

import asyncio
import inspect
import time


async def until(condition, limit_s=20):
    deadline_s = time.monotonic() + limit_s
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline_s, f"still false: {inspect.getsource(condition)}"
        await asyncio.sleep(0.02)
