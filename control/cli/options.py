"""Options that several commands share."""

from pathlib import Path

import click

PATH = click.Path(path_type=Path)
PORT = click.IntRange(0, 65535)
POSITIVE = click.IntRange(min=1)

config_option = click.option(
    "-c",
    "--config",
    "config_path",
    type=PATH,
    metavar="FILE",
    help="A config file.  [default: the example config]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
