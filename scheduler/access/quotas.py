"""Rate limits that all of a gateway's processes share, in a small mapped file.

Each limit is one number, the time at which its allowance will be whole again (the generic cell
rate algorithm). An allowance is one minute's worth.
"""

import fcntl
import hashlib
import math
import mmap
import os
import tempfile
import time
from typing import Self

_WINDOW_S = 60.0
_SLOTS = 1 << 18
_SLOT_BYTES = 16  # the hash of a limit's name, and its time


class Quotas:
    """Owns the file. It is locked for each change only if other processes have it too."""

    def __init__(self, descriptor: int, *, shared: bool) -> None:
        self.descriptor = descriptor
        self.is_shared = shared
        memory = memoryview(mmap.mmap(descriptor, _SLOTS * _SLOT_BYTES))
        half = len(memory) // 2
        self._names, self.times_s = memory[:half].cast("Q"), memory[half:].cast("d")

    @classmethod
    def create(cls, *, shared: bool) -> Self:
        with tempfile.TemporaryFile() as file:
            file.truncate(_SLOTS * _SLOT_BYTES)
            return cls(os.dup(file.fileno()), shared=shared)

    def close(self) -> None:
        os.close(self.descriptor)

    def limit(self, name: str, per_minute: float) -> "Limit":
        """Limits of one name are one limit, in every process and across reloads."""
        wanted = 1 + int(hashlib.sha256(name.encode()).hexdigest()[:15], 16)
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
        try:
            slots = ((wanted + step) % _SLOTS for step in range(_SLOTS))
            slot = next((each for each in slots if self._names[each] in (0, wanted)), 0)
            self._names[slot] = wanted
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)
        return Limit(self, slot, per_minute)


class Limit:
    __slots__ = ("_quotas", "_slot", "_unit_s")

    def __init__(self, quotas: Quotas, slot: int, per_minute: float) -> None:
        self._quotas = quotas
        self._slot = slot
        self._unit_s = _WINDOW_S / per_minute

    def wait_s(self) -> float:
        """Until any allowance is left. It is 0 or less if some is."""
        owed_s = self._quotas.times_s[self._slot] - time.monotonic()
        return min(owed_s, owed_s + self._unit_s - _WINDOW_S)

    def take(self, amount: float, required: float) -> float:
        """Take `amount` and give 0, if `required` is there. Else give the seconds until it is.

        What is taken beyond the allowance is owed, and a negative amount is given back.
        """
        quotas = self._quotas
        if quotas.is_shared:
            fcntl.lockf(quotas.descriptor, fcntl.LOCK_EX)
        now_s = time.monotonic()
        owed_s = quotas.times_s[self._slot] - now_s
        wait_s = owed_s + required * self._unit_s - _WINDOW_S
        if owed_s <= 0:
            owed_s = wait_s = 0.0
        if wait_s <= 1e-6:
            quotas.times_s[self._slot] = now_s + owed_s + amount * self._unit_s
        if quotas.is_shared:
            fcntl.lockf(quotas.descriptor, fcntl.LOCK_UN)
        return min(wait_s, owed_s) if wait_s > 1e-6 else 0.0

    def adjust(self, amount: float) -> None:
        """Take what has been used already, or give back a negative amount."""
        self.take(amount, -math.inf)
