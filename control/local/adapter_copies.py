"""Copies of adapters' folders, so that a replica restarts with the files that it first had.

Their owner may overwrite or delete the originals at any time. The copies are open files with no
name, so none outlives the command, even after SIGKILL. Replicas reach them through /proc.
"""

import os
import shutil
import tempfile
import weakref
from contextlib import ExitStack
from pathlib import Path

from headrace.core.adapters.held import HeldAdapter
from headrace.core.errors import SetupError
from headrace.core.hub import ADAPTER_FILES


class AdapterCopy:
    """Its `paths`, by file name, are good for as long as it is referred to."""

    def __init__(self, adapter: HeldAdapter) -> None:
        self.paths: dict[str, Path] = {}
        files = ExitStack()
        weakref.finalize(self, files.close)
        folder = adapter.open()
        try:
            for name in ADAPTER_FILES:
                copy = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                self.paths[name] = Path(f"/proc/{os.getpid()}/fd/{copy.fileno()}")
                shutil.copyfile(folder / name, self.paths[name])
        except OSError as error:
            raise SetupError(f"cannot copy the adapter {folder}: {error.strerror}") from None
        adapter.open()  # which raises if it changed meanwhile


_by_digest: weakref.WeakValueDictionary[str, AdapterCopy] = weakref.WeakValueDictionary()


def copy_of(adapter: HeldAdapter) -> AdapterCopy:
    """All configs and pools that have an adapter share one copy."""
    if (copy := _by_digest.get(adapter.digest)) is None:
        copy = _by_digest[adapter.digest] = AdapterCopy(adapter)
    return copy
