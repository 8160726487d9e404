"""Reading tables as people save them: CSV in any common dialect, or JSON Lines.

Titles above the header, empty rows, and the case and spacing of column names make no difference.
"""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.core.errors import ConfigError

Columns = Mapping[str, Sequence[str]]
"""Each column that is wanted, and its other names."""

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_MAX_FIELD_CHARS = 16 << 20


@dataclass(frozen=True, slots=True)
class Row:
    place: str
    """The file and line, for messages."""
    values: dict[str, Any]
    """A column that the row leaves empty is absent."""

    def wrong(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.place}: {problem}")

    def text(self, column: str) -> str:
        value = self.values[column]
        if isinstance(value, list | dict):
            raise self.wrong(f"{column} must be text")
        return str(value)


def read_table(path: Path, required: Columns, optional: Columns | None = None) -> Iterator[Row]:
    columns = {**required, **(optional or {})}
    known = {_plain(name): column for column in columns for name in (column, *columns[column])}
    count = 0
    with _opened(path) as lines:
        head = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
        for number, record in _records(path, head, lines, known, set(required)):
            values = {
                known[_plain(name)]: value.strip() if isinstance(value, str) else value
                for name, value in record
                if _plain(name) in known and value is not None and str(value).strip()
            }
            row = Row(f"{path}:{number}", values)
            if missing := [column for column in required if column not in values]:
                raise row.wrong(f"the row has no {missing[0]}")
            count += 1
            yield row
    if not count:
        raise ConfigError(f"{path}: there are no rows")


def read_texts(path: Path) -> list[str]:
    """The `text` column of a table, or the lines of any other file."""
    if path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".ndjson", ".json"):
        return [row.text("text") for row in read_table(path, {"text": ("prompt", "content")})]
    with _opened(path) as lines:
        texts = [line.strip() for line in lines if line.strip()]
    if not texts:
        raise ConfigError(f"{path}: there is no text")
    return texts


@contextmanager
def _opened(path: Path) -> Iterator[Iterator[str]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not a text file in UTF-8; save it as one") from None


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).lower()


_Records = Iterator[tuple[int, Iterable[tuple[str, Any]]]]


def _records(
    path: Path, head: list[str], rest: Iterator[str], known: dict[str, str], required: set[str]
) -> _Records:
    for index, line in enumerate(head):
        if line.lstrip().startswith("{"):
            return _json_records(path, itertools.chain(head[index:], rest), index + 1)
        headers = {each: next(csv.reader([line], delimiter=each), []) for each in _SEPARATORS}
        for separator, names in sorted(headers.items(), key=lambda pair: -len(pair[1])):
            found = [known[_plain(name)] for name in names if _plain(name) in known]
            if len(found) > len(set(found)):
                raise ConfigError(f"{path}:{index + 1}: two columns mean the same; keep one")
            if required <= set(found):
                body = itertools.chain(head[index + 1 :], rest)
                return _csv_records(path, body, names, separator, index + 1)
    wanted = " and ".join(sorted(required))
    raise ConfigError(f"{path}: found no header that names {wanted}; it must be CSV or JSON Lines")


def _json_records(path: Path, lines: Iterable[str], first: int) -> _Records:
    for number, line in enumerate(lines, first):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise ConfigError(f"{path}:{number}: expected one JSON object on each line")
        yield number, record.items()


def _csv_records(
    path: Path, lines: Iterable[str], names: list[str], separator: str, header_line: int
) -> _Records:
    csv.field_size_limit(_MAX_FIELD_CHARS)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            number = header_line + reader.line_num
            if any(cell.strip() for cell in cells[len(names) :]):
                raise ConfigError(
                    f"{path}:{number}: the row has more cells than the header; "
                    f"put quotes around a text that holds {separator!r}"
                )
            if any(cell.strip() for cell in cells) and cells != names:
                yield number, zip(names, cells, strict=False)
    except csv.Error as error:
        raise ConfigError(f"{path}:{header_line + reader.line_num}: bad quoting: {error}") from None
