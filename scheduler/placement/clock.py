"""The time, and timers. The pipeline is given a clock, so that tests can run it in virtual time."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    def __init__(self) -> None:
        self.now: Callable[[], float] = time.monotonic
        self.call_later: Callable[[float, Callable[[], None]], Timer]
        self.call_later = asyncio.get_running_loop().call_later
