"""Putting the gateway together, and opening its ports."""

import errno
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from headrace.core.addresses import host_port
from headrace.core.config.schema import Config, GatewaySettings
from headrace.core.errors import SetupError
from headrace.scheduler.catalog import Catalog, Codecs
from headrace.scheduler.dispatch import Dispatcher
from headrace.scheduler.fleet import Fleet
from headrace.scheduler.frontends.descriptions import Descriptions
from headrace.scheduler.frontends.grpc_server import create_server
from headrace.scheduler.frontends.http_server import api_app, metrics_app
from headrace.scheduler.frontends.inference import Inference
from headrace.scheduler.metrics import Metrics
from headrace.scheduler.passthrough import Passthrough
from headrace.scheduler.placement import Placement

_STOP_GRACE_S = 2.0


@dataclass(frozen=True, slots=True)
class Endpoints:
    """Where a running gateway listens, each as HOST:PORT."""

    http: str
    grpc: str
    metrics: str


def check_ports(settings: GatewaySettings) -> None:
    """Fail now, and not after the models have loaded."""
    with ExitStack() as held:
        for service in ("http", "grpc", "metrics"):
            held.enter_context(_listen(settings, service))


@asynccontextmanager
async def run_gateway(config: Config, codecs: Codecs, fleet: Fleet) -> AsyncIterator[Endpoints]:
    settings = config.gateway
    catalog = Catalog(config, codecs, fleet)
    placement = Placement(settings, fleet)
    metrics = Metrics(fleet, placement)
    dispatcher = Dispatcher(config, catalog, placement, metrics)
    passthrough = Passthrough(config, fleet, placement, metrics)
    inference = Inference(catalog, dispatcher, passthrough, metrics)
    server = create_server(settings, catalog, inference, Descriptions(catalog, fleet, metrics))

    async with AsyncExitStack() as running:
        # gRPC would log its own failure to bind, and give no reason.
        _listen(settings, "grpc").close()
        grpc_port = server.add_insecure_port(host_port(settings.host, settings.grpc_port))
        await server.start()
        running.push_async_callback(server.stop, _STOP_GRACE_S)

        async def serve(app: web.Application, service: str) -> str:
            listener = running.enter_context(_listen(settings, service))
            runner = web.AppRunner(app, access_log=None, shutdown_timeout=_STOP_GRACE_S)
            await runner.setup()
            running.push_async_callback(runner.cleanup)
            await web.SockSite(runner, listener).start()
            return host_port(settings.host, listener.getsockname()[1])

        # The HTTP port opens last, because it is the one that says "ready".
        metrics_address = await serve(metrics_app(fleet, metrics), "metrics")
        http_address = await serve(api_app(fleet, catalog, settings.policy), "http")
        yield Endpoints(http_address, host_port(settings.host, grpc_port), metrics_address)


def _listen(settings: GatewaySettings, service: str) -> socket.socket:
    host, port = settings.host, getattr(settings, f"{service}_port")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"port {port} is in use; free it, or choose another with --{service}-port"
        else:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
            message = f"cannot listen on {host_port(host, port)}: {reason}; see --host"
        raise SetupError(message) from None
