"""The control state: one SQLite file, which the commands may use while the control process does."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel

from headrace.control.rollouts.probes import Baselines
from headrace.control.rollouts.traffic import Traffic
from headrace.core.config.hybrid import ControlSettings
from headrace.core.errors import SetupError
from headrace.core.files import replace_file
from headrace.scheduler.policy.weights import Weights
from headrace.scheduler.telemetry.state_folder import StateFolder

FORMAT = 1

Document = TypeVar("Document", bound=BaseModel)

# The key of each kind of document. These are part of the format, whatever the classes are called.
_KINDS: dict[type[BaseModel], str] = {
    Baselines: "Baselines",
    Weights: "Steering",
    Traffic: "Traffic",
}

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS documents (kind, name, body, PRIMARY KEY (kind, name));
CREATE TABLE IF NOT EXISTS processes (
    process PRIMARY KEY, gateway, number, start_s, end_s, ended, missed_s
);
CREATE TABLE IF NOT EXISTS losses (gateway, start_s, end_s);
CREATE TABLE IF NOT EXISTS usage (
    minute, model, pool, tenant, purpose,
    requests, input_tokens, output_tokens, estimated_tokens, usd,
    PRIMARY KEY (minute, model, pool, tenant, purpose)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS capacity (process, sharers, gpus, usd_per_hour, start_s, end_s);
CREATE INDEX IF NOT EXISTS capacity_by_end ON capacity (end_s);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class State:
    """Use in a `with` block."""

    def __init__(self, settings: ControlSettings, *, create: bool = False) -> None:
        self.folder = folder = StateFolder(settings)
        if not (create or folder.database.exists()):
            raise SetupError(
                f"there is no control state in {folder.path}; run `headrace serve` or "
                "`headrace control` with this config first"
            )
        with self._explaining():
            self.db = sqlite3.connect(folder.database, timeout=10, isolation_level=None)
            (found,) = self.db.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise SetupError(f"a later Headrace wrote {folder.database}; upgrade to open it")
            self.db.execute("PRAGMA journal_mode = WAL")
            self.db.execute("PRAGMA synchronous = NORMAL")
            if not found:
                self.db.executescript(_SCHEMA)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.db.close()

    @contextmanager
    def transaction(self, mode: str = "IMMEDIATE") -> Iterator[None]:
        with self._explaining(), self.db:
            self.db.execute(f"BEGIN {mode}")
            yield

    def read(self, kind: type[Document], name: str) -> Document:
        query = "SELECT body FROM documents WHERE kind = ? AND name = ?"
        row = self.db.execute(query, (_KINDS[kind], name)).fetchone()
        return kind.model_validate_json(row[0]) if row else kind()

    def names(self, kind: type[BaseModel]) -> list[str]:
        query = "SELECT name FROM documents WHERE kind = ? ORDER BY name"
        return [name for (name,) in self.db.execute(query, (_KINDS[kind],))]

    def write(self, name: str, document: BaseModel) -> None:
        self.db.execute(
            "INSERT INTO documents VALUES (?, ?, ?) "
            "ON CONFLICT DO UPDATE SET body = excluded.body WHERE body != excluded.body",
            (_KINDS[type(document)], name, document.model_dump_json()),
        )

    def publish(self, gateways: int | None = None) -> Weights:
        """Bring the weights file up to date with what has been committed."""
        with self.transaction():
            last = self.read(Weights, "")
            models = {name: self.read(Traffic, name).override for name in self.names(Traffic)}
            weights = Weights(
                version=last.version, gateways=gateways or last.gateways, models=models
            )
            try:
                published = self.folder.read_weights()
            except SetupError:
                published = Weights(version=-1)
            if weights != last or weights != published:
                # By the clock, so that gateways also follow a state that came from a backup.
                version = max(last.version, published.version, time.time_ns() // 1_000_000) + 1
                weights = weights.model_copy(update={"version": version})
                self.write("", weights)
                replace_file(self.folder.weights, weights.model_dump_json(indent=2))
        return weights

    def back_up(self, path: Path) -> None:
        if path.exists():
            raise SetupError(f"{path} exists; name a new file")
        with self._explaining(path), closing(sqlite3.connect(path)) as copy:
            self.db.backup(copy)

    @contextmanager
    def _explaining(self, path: Path | None = None) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise SetupError(f"cannot use {path or self.folder.database}: {error}") from None
