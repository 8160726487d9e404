"""Everything that `serve` and `demo` run: local replicas, and the gateway in front."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress

import uvloop

from headrace.control.local.requirements import check_local_serving
from headrace.control.local.versions import download_models, with_built_text
from headrace.core.config.schema import Config
from headrace.scheduler.catalog import Codecs
from headrace.scheduler.fleet import Fleet, configured_replicas
from headrace.scheduler.gateway import Endpoints, check_ports, run_gateway
from headrace.scheduler.replica import ReplicaSpec

Work = Callable[[Endpoints], Awaitable[None]]


def run_stack(
    config: Config, work: Work, *, fronted: Sequence[ReplicaSpec] = (), tokenizer: str | None = None
) -> None:
    """Start the stack, do `work`, and stop. A signal stops it early."""
    # Ctrl-C would otherwise wait for the download threads. There is nothing to clean up yet.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    check_ports(config.gateway)
    if config.local_pools:
        check_local_serving()
        download_models(config)
    codecs = Codecs.load(with_built_text(config), tokenizer)
    with suppress(asyncio.CancelledError):
        uvloop.run(_run(config, codecs, [*configured_replicas(config), *fronted], work))


async def _run(config: Config, codecs: Codecs, running: list[ReplicaSpec], work: Work) -> None:
    _cancel_on_signals()
    async with AsyncExitStack() as stack:
        fleet = await stack.enter_async_context(Fleet(config))
        if config.local_pools:
            from headrace.control.local.supervisor import Supervisor  # needs the [local] extra

            await stack.enter_async_context(Supervisor(config, codecs, fleet))
        await fleet.add(*running)
        await work(await stack.enter_async_context(run_gateway(config, codecs, fleet)))


def _cancel_on_signals() -> None:
    main = asyncio.current_task()
    assert main

    def stop() -> None:
        if not main.cancelling():  # a second signal must not interrupt the clean-up
            main.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as SIGHUP is under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop)
