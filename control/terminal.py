"""What the commands print with."""

import io
import json
import re
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any

from rich.console import Console

# Markup is off, since names and answers are other people's text.
console = Console(markup=False, highlight=False, emoji=False)
notes = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Without the escape codes that would let a model's answer drive the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


def print_json(value: Any, *, one_line: bool = False) -> None:
    print(json.dumps(value, indent=None if one_line else 2), flush=True)


def quiet_stdout() -> AbstractContextManager[Any]:
    """For libraries that print as they work."""
    return redirect_stdout(io.StringIO())
