"""`headrace serve`"""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headrace.control.stack import run_stack
from headrace.control.terminal import log_to_stderr, notes
from headrace.core.addresses import ReplicaAddress
from headrace.core.config.loading import load_config
from headrace.core.config.schema import Config, Objectives
from headrace.core.errors import ConfigError
from headrace.scheduler.gateway import Endpoints
from headrace.scheduler.replica import ReplicaSpec


def serve(
    config_path: Path | None, triton: Sequence[str], tokenizer: str | None, **options: Any
) -> None:
    if triton and config_path:
        raise ConfigError("give either --triton or -c; a config names servers in a `triton` pool")
    if tokenizer and not triton:
        raise ConfigError(
            "--tokenizer goes with --triton; in a config, a model's `source` gives it"
        )
    log_to_stderr()
    config = with_options(Config() if triton else load_config(config_path), options)
    if not triton and not config_path:
        notes.print("Serving the example config. Name your own with -c FILE.", style="dim")
    run_stack(config, _announce_and_wait, fronted=_fronted(triton), tokenizer=tokenizer)


def with_options(config: Config, options: dict[str, Any]) -> Config:
    """The options that were given replace the config's `gateway` settings."""
    given = {name: value for name, value in options.items() if value is not None}
    if limits := {name: given.pop(name) for name in Objectives.model_fields if name in given}:
        given["slo"] = Objectives(**(config.gateway.slo or Objectives()).model_dump() | limits)
    return config.model_copy(update={"gateway": config.gateway.model_copy(update=given)})


def _fronted(triton: Sequence[str]) -> list[ReplicaSpec]:
    try:
        addresses = {address.grpc: address for address in map(ReplicaAddress.parse, triton)}
    except ValueError as error:
        raise ConfigError(f"--triton: {error}") from None
    return [ReplicaSpec(name, address) for name, address in addresses.items()]


async def _announce_and_wait(endpoints: Endpoints) -> None:
    notes.print("Headrace is listening. Ctrl-C stops it.", style="bold green")
    notes.print(f"  gRPC     {endpoints.grpc}")
    notes.print(f"  HTTP     http://{endpoints.http}/v2/health/ready")
    notes.print(f"  metrics  http://{endpoints.metrics}/metrics")
    await asyncio.Event().wait()
