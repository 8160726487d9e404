"""Rate limits that all of a gateway's processes share, in a small mapped file.

Each limit is one number, the time at which its allowance will be whole again (the generic cell
rate algorithm). An allowance is one minute's worth.
"""

import fcntl
import hashlib
import math
import mmap
import os
import struct
import tempfile
import time
from typing import Self

_WINDOW_S = 60.0
_SLOT = struct.Struct("<Qd")
_SLOTS = 1 << 18


def id_of(name: str) -> int:
    return int(hashlib.sha256(name.encode()).hexdigest()[:15], 16)


class Quotas:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, _SLOTS * _SLOT.size)

    @classmethod
    def create(cls) -> Self:
        with tempfile.TemporaryFile() as file:
            file.truncate(_SLOTS * _SLOT.size)
            return cls(os.dup(file.fileno()))

    def close(self) -> None:
        self._memory.close()
        os.close(self.descriptor)

    def take(self, limit_id: int, per_minute: float, amount: float) -> float:
        """Take `amount` and give 0, or give the seconds until it can be had."""
        return self._change(limit_id, per_minute, amount, amount)

    def overdraw(self, limit_id: int, per_minute: float, amount: float) -> float:
        """As `take`, but any allowance that is left will do."""
        return self._change(limit_id, per_minute, amount, 1)

    def adjust(self, limit_id: int, per_minute: float, amount: float) -> None:
        """Take what has been used already, or give back a negative amount."""
        self._change(limit_id, per_minute, amount, -math.inf)

    def _change(self, limit_id: int, per_minute: float, amount: float, required: float) -> float:
        unit_s = _WINDOW_S / per_minute
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
        try:
            offset, whole_s = self._find(limit_id)
            now_s = time.monotonic()
            owed_s = max(0.0, whole_s - now_s)
            if owed_s and (wait_s := owed_s + required * unit_s - _WINDOW_S) > 1e-6:
                return min(wait_s, owed_s)
            _SLOT.pack_into(self._memory, offset, limit_id, now_s + owed_s + amount * unit_s)
            return 0.0
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def _find(self, limit_id: int) -> tuple[int, float]:
        for step in range(_SLOTS):
            offset = (limit_id + step) % _SLOTS * _SLOT.size
            found, whole_s = _SLOT.unpack_from(self._memory, offset)
            if found in (0, limit_id):
                break
        return offset, whole_s
