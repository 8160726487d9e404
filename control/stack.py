"""Everything that `serve` and `demo` run: local replicas, and the gateway in front."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import uvloop

from headrace.control.local.downloads import download_models
from headrace.control.local.plan import local_replicas
from headrace.control.local.requirements import check_local_serving
from headrace.core.config.schema import Config
from headrace.core.errors import HeadraceError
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
    if local_replicas(config):
        check_local_serving()
        download_models(config)
    codecs = Codecs.load(config, tokenizer)
    try:
        with suppress(asyncio.CancelledError):
            uvloop.run(_run(config, codecs, [*configured_replicas(config), *fronted], work))
    except ExceptionGroup as group:
        raise _first_failure(group) from None


async def _run(config: Config, codecs: Codecs, running: list[ReplicaSpec], work: Work) -> None:
    _cancel_on_signals()
    async with Fleet(config) as fleet, asyncio.TaskGroup() as tasks:
        supervising = None
        if local_replicas(config):
            from headrace.control.local.supervisor import Supervisor  # needs the [local] extra

            supervisor = Supervisor(config, fleet)
            supervising = tasks.create_task(supervisor.run())
            await supervisor.started()
        await fleet.add(*running)
        async with run_gateway(config, codecs, fleet) as endpoints:
            await work(endpoints)
        if supervising:
            supervising.cancel()


def _cancel_on_signals() -> None:
    main = asyncio.current_task()
    assert main

    def stop() -> None:
        if not main.cancelling():  # a second signal must not interrupt the clean-up
            main.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as SIGHUP is under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop)


def _first_failure(group: ExceptionGroup[Exception]) -> Exception:
    """Replicas of one repository fail alike, so one message is enough. Faults stay whole."""
    first = group.exceptions[0]
    if isinstance(first, ExceptionGroup):
        return _first_failure(first)
    return first if isinstance(first, HeadraceError) else group
