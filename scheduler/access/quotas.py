"""Rate limits that all of a gateway's processes share, in a small mapped file.

Each limit is one number, the time at which its allowance will be whole again (the generic cell
rate algorithm). An allowance is one minute's worth.
"""

import fcntl
import mmap
import os
import struct
import tempfile
import time
from typing import Self

_WINDOW_S = 60.0
_SLOT = struct.Struct("<Qd")
_SLOTS = 1 << 18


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

    def take(
        self, limit_id: int, per_minute: float, amount: float, *, owing: bool = False
    ) -> float:
        """Take `amount` and give 0, or give the seconds until that can be done.

        With `owing` it is taken anyway, for what has been used already.
        """
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
        try:
            offset, whole_s = self._find(limit_id)
            now_s = time.monotonic()
            owed_s = max(0.0, whole_s - now_s)
            cost_s = amount * _WINDOW_S / per_minute
            if owed_s and not owing and (wait_s := owed_s + cost_s - _WINDOW_S) > 1e-6:
                return min(wait_s, owed_s)
            _SLOT.pack_into(self._memory, offset, limit_id, now_s + owed_s + cost_s)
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
