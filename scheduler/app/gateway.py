"""Putting one gateway process together, and opening its ports."""

import asyncio
import errno
import gc
import os
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

import grpc
from prometheus_client.core import Metric

from headrace.core.addresses import host_port
from headrace.core.config.gateway import GatewaySettings
from headrace.core.errors import SetupError
from headrace.scheduler.access.quotas import Quotas
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.fleet.watchdog import Watchdog
from headrace.scheduler.frontends.http_apps import api_app, metrics_app, serving
from headrace.scheduler.frontends.service import Service, Setup
from headrace.scheduler.frontends.triton.grpc_server import create_server
from headrace.scheduler.telemetry.control_client import reporting
from headrace.scheduler.transport.tls import server_context, server_credentials

_STOP_GRACE_S = 1.0
_POLL_S = 0.05
_ALLOCATIONS_BETWEEN_COLLECTIONS = 10_000


@dataclass(frozen=True, slots=True)
class Endpoints:
    """Where a running gateway listens, each as HOST:PORT."""

    http: str
    grpc: str
    metrics: str


class Gateway(Protocol):
    """In this process, or in several."""

    endpoints: Endpoints

    async def configure(self, setup: Setup) -> None: ...

    async def drain(self) -> None: ...


class Servers:
    """One process's gRPC and HTTP ports."""

    def __init__(
        self, service: Service, rpc: grpc.aio.Server, http: asyncio.Server, endpoints: Endpoints
    ) -> None:
        self.service = service
        self.endpoints = endpoints
        self._rpc = rpc
        self._http = http

    async def configure(self, setup: Setup) -> None:
        self.service.configure(setup)

    async def drain(self) -> None:
        """Take no more, and wait for what is open. A client's idle stream is not waited for."""
        service, settings = self.service, self.service.config.gateway
        service.leaving = True
        await asyncio.sleep(settings.drain_delay_s)
        self._http.close()
        going_away = asyncio.create_task(self._rpc.stop(settings.drain_timeout_s + _STOP_GRACE_S))
        await asyncio.sleep(2 * _POLL_S)  # for requests that were already on their way
        service.closed = True
        deadline_s = time.monotonic() + settings.drain_timeout_s
        while service.metrics.in_flight.total() and time.monotonic() < deadline_s:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        await asyncio.gather(self._rpc.stop(_STOP_GRACE_S), going_away)


def check_ports(settings: GatewaySettings) -> None:
    """Fail now, and not after the models have loaded."""
    with ExitStack() as held:
        for port in ("http", "grpc", "metrics"):
            held.enter_context(listen(settings, port))
    if settings.tls:
        server_context(settings.tls)


@asynccontextmanager
async def run_gateway(
    setup: Setup, fleet: Fleet, reload: Callable[[], None]
) -> AsyncIterator[Gateway]:
    settings = setup.config.gateway
    async with AsyncExitStack() as running:
        running.callback((quotas := Quotas.create()).close)
        service = Service(setup, fleet, quotas)

        async def collect() -> list[Metric]:
            return list(service.metrics.collect())

        listener = running.enter_context(listen(settings, "metrics"))
        await running.enter_async_context(
            serving(metrics_app(fleet, collect), listener, settings.idle_timeout_s)
        )
        yield await running.enter_async_context(
            run_servers(service, reload, listener.getsockname()[1])
        )


@asynccontextmanager
async def run_servers(
    service: Service, reload: Callable[[], None], metrics_port: int
) -> AsyncIterator[Servers]:
    settings = service.config.gateway
    shared = settings.workers > 1
    name = f"{socket.gethostname()}:{settings.http_port or metrics_port}"  # the same in each worker
    async with AsyncExitStack() as running:
        if service.tracing:
            running.callback(service.tracing.close)
        watchdog = Watchdog(service.fleet, lambda: service.config.gateway.stall_timeout_s)
        running.callback(asyncio.create_task(watchdog.run()).cancel)

        running.callback(service.shadows.stop)
        if service.config.control.state:
            await running.enter_async_context(reporting(service, name))

        listen(settings, "grpc", shared=shared).close()  # gRPC would give no reason for a failure
        rpc, address = create_server(service), host_port(settings.host, settings.grpc_port)
        tls = settings.tls
        grpc_port = (
            rpc.add_secure_port(address, server_credentials(tls))
            if tls
            else rpc.add_insecure_port(address)
        )
        await rpc.start()
        running.push_async_callback(rpc.stop, _STOP_GRACE_S)

        # The HTTP port opens last, because it is the one that says "ready".
        listener = running.enter_context(listen(settings, "http", shared=shared))
        ports = (listener.getsockname()[1], grpc_port, metrics_port)
        context = server_context(tls) if tls else None
        http = await running.enter_async_context(
            serving(api_app(service, reload), listener, settings.idle_timeout_s, context)
        )
        yield Servers(
            service, rpc, http, Endpoints(*(host_port(settings.host, port) for port in ports))
        )


def spare_the_collector() -> None:
    """For a process that has started, and will do little but serve. Requests leave few cycles."""
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)


def listen(settings: GatewaySettings, service: str, *, shared: bool = False) -> socket.socket:
    host, port = settings.host, getattr(settings, f"{service}_port")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, reuse_port=shared)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"port {port} is in use; free it, or choose another with --{service}-port"
        else:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
            message = f"cannot listen on {host_port(host, port)}: {reason}; see --host"
        raise SetupError(message) from None
