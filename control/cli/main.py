"""The `headrace` command."""

import os
from typing import Any

import click

from headrace.control.cli import building, measuring, operating, serving
from headrace.core.errors import HeadraceError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except HeadraceError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
    commands=[*serving.COMMANDS, *building.COMMANDS, *measuring.COMMANDS, *operating.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="headrace")
def main() -> None:
    """Serve LLMs from fleets of Triton servers. Start with `headrace demo`."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
