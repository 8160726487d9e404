"""One table, for the terminal as CSV, or as an HTML page with plots."""

import csv
import io
from collections.abc import Sequence
from html import escape
from pathlib import Path

from rich import box
from rich.table import Table

from headrace.control.terminal import console, printable
from headrace.core.files import replace_file

Rows = Sequence[Sequence[str]]
"""The first is the header."""

_STYLE = """body { font: 15px sans-serif; margin: 2em auto; max-width: 60em; padding: 0 1em }
table { border-collapse: collapse; margin-bottom: 2em } svg { max-width: 100%; display: block }
td, th { padding: .3em .8em; text-align: right; border-bottom: 1px solid #ddd }
td:first-child, th:first-child { text-align: left }"""


def print_table(rows: Rows) -> None:
    table = Table(printable(rows[0][0]), box=box.SIMPLE_HEAD, collapse_padding=True)
    for heading in rows[0][1:]:
        table.add_column(printable(heading), justify="right", overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(printable, row))
    console.print(table)


def write_csv(path: Path, rows: Sequence[Sequence[object]]) -> None:
    """A spreadsheet would run a cell that begins like a formula, so such text gets a quote mark."""

    def inert(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(inert, row) for row in rows)
    replace_file(path, text.getvalue())


def write_page(path: Path, title: str, note: str, rows: Rows, plots: Sequence[str]) -> None:
    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>',
        f"<style>{_STYLE}</style><h1>{escape(title)}</h1><p>{escape(note)}</p>",
        f"<table>{line(rows[0], 'th')}{''.join(line(row, 'td') for row in rows[1:])}</table>",
    ]
    replace_file(path, "\n".join([*parts, *plots]))
