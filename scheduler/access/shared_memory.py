"""A small mapped file, for what all of a gateway's processes must agree on at once."""

import fcntl
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

SLOTS = 1 << 18
_COLUMNS = 5
_BYTES = _COLUMNS * SLOTS * 8


class SharedMemory:
    """Owns the file: a table of rate limits and a table of sequences, each of SLOTS rows."""

    def __init__(self, descriptor: int, *, shared: bool) -> None:
        self.descriptor = descriptor
        self.is_shared = shared
        """Whether other processes have it too, so that a change needs the lock."""
        memory, size = memoryview(mmap.mmap(descriptor, _BYTES)), _BYTES // _COLUMNS
        columns = (memory[start : start + size] for start in range(0, _BYTES, size))
        self.limit_names = next(columns).cast("Q")
        self.limit_times_s = next(columns).cast("d")
        self.sequence_keys = next(columns).cast("Q")
        self.sequence_replicas = next(columns).cast("Q")
        self.sequence_times_s = next(columns).cast("d")

    @classmethod
    def create(cls, *, shared: bool) -> Self:
        with tempfile.TemporaryFile() as file:
            file.truncate(_BYTES)
            return cls(os.dup(file.fileno()), shared=shared)

    def close(self) -> None:
        os.close(self.descriptor)

    def lock(self) -> None:
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)

    def unlock(self) -> None:
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.lock()
        try:
            yield
        finally:
            self.unlock()
