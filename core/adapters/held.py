"""The adapters that a replica holds, as its model's config.pbtxt lists them."""

import functools
import hashlib
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from headrace.core.config.models import Checkpoint
from headrace.core.errors import SetupError
from headrace.core.files import checksum
from headrace.core.hub import ADAPTER_FILES, fetch_adapter

PARAMETER = "adapters"


class HeldAdapter(Checkpoint):
    digest: str
    """Of its files. A name may come to mean another adapter, and a digest cannot."""

    @classmethod
    def find(cls, adapter: Checkpoint) -> Self:
        """As it is now. One from the Hub is pinned to its commit."""
        folder = fetch_adapter(adapter)
        revision = None if str(folder) == adapter.source else folder.name
        return cls(source=adapter.source, revision=revision, digest=digest_of(folder))

    def open(self) -> Path:
        """Its folder, if that still holds what the digest says."""
        if digest_of(folder := fetch_adapter(self)) != self.digest:
            raise SetupError(
                f"the adapter {self.source} has changed since the repository was written; "
                "write or build that again"
            )
        return folder


_LISTING = TypeAdapter(dict[str, HeldAdapter])


def write_listing(adapters: dict[str, HeldAdapter]) -> str:
    return _LISTING.dump_json(adapters, exclude_none=True).decode()


def read_listing(text: str) -> dict[str, HeldAdapter]:
    """It raises a ValueError for a text that is no listing."""
    return _LISTING.validate_json(text) if text else {}


def digest_of(folder: Path) -> str:
    paths = [folder / name for name in ADAPTER_FILES]
    marks = [(each.st_ino, each.st_ctime_ns, each.st_size) for each in map(Path.stat, paths)]
    sums = "".join(map(_checksum, paths, marks))
    return hashlib.sha256(sums.encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=4096)
def _checksum(path: Path, _unchanged: object) -> str:
    """Each reload asks about every adapter, and few have changed."""
    return checksum(path)
