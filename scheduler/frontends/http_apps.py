"""The two HTTP ports: the APIs on one, Prometheus on the other."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from headrace.core.errors import Code, RequestError
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.frontends.exchange import error_response, guarded
from headrace.scheduler.frontends.openai.api import OpenAiApi
from headrace.scheduler.frontends.service import Service
from headrace.scheduler.frontends.triton.http_api import TritonApi
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.telemetry.metrics import fleet_metrics
from headrace.scheduler.telemetry.status import fleet_status

_STOP_GRACE_S = 1.0
_FIRST_REQUEST_S = 10.0
_BACKLOG = 4096


def api_app(service: Service, reload: Callable[[], None]) -> web.Application:
    async def live(_: web.Request) -> web.Response:
        return web.Response()

    async def ready(_: web.Request) -> web.Response:
        return web.Response(status=200 if service.ready else 503)

    async def status(_: web.Request, caller: Caller) -> web.Response:
        if caller.grant:
            _require_admin(caller)
        return web.json_response(fleet_status(service))

    async def ask_to_reload(_: web.Request, caller: Caller) -> web.Response:
        _require_admin(caller)
        reload()
        return web.Response(status=202)

    async def unknown(request: web.Request) -> web.Response:
        return error_response(request, RequestError(Code.NOT_FOUND, "there is no such route"))

    app = web.Application(client_max_size=service.config.gateway.max_message_mb << 20)
    routes = OpenAiApi(service).routes() | TritonApi(service).routes()
    for route, handler in (
        routes | {"GET /status": status, "POST /admin/reload": ask_to_reload}
    ).items():
        method, path = route.split()
        app.router.add_route(method, path, guarded(service, handler))
    app.router.add_get("/v2/health/live", live)
    app.router.add_get("/v2/health/ready", ready)
    app.router.add_route("*", "/{rest:.*}", unknown)
    return app


def metrics_app(
    fleet: Fleet, collect: Callable[[], Awaitable[Iterable[Metric]]]
) -> web.Application:
    async def page(_: web.Request) -> web.Response:
        body = generate_latest(_Collected([*await collect(), *fleet_metrics(fleet)]))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def targets(_: web.Request) -> web.Response:
        """The replicas' own metrics ports, in the format of Prometheus's http_sd_configs."""
        groups = [
            {"targets": [address], "labels": {"replica": name}}
            for name, replica in fleet.replicas.items()
            if (address := replica.spec.metrics_address)
        ]
        return web.json_response(groups)

    app = web.Application()
    app.router.add_get("/metrics", page)
    app.router.add_get("/targets", targets)
    return app


@asynccontextmanager
async def serving(
    app: web.Application, listener: socket.socket, idle_s: float, tls: ssl.SSLContext | None = None
) -> AsyncIterator[asyncio.Server]:
    runner = web.AppRunner(
        app,
        access_log=None,
        shutdown_timeout=_STOP_GRACE_S,
        keepalive_timeout=idle_s,
        handler_cancellation=True,
    )
    await runner.setup()
    loop = asyncio.get_running_loop()

    def connect() -> web.RequestHandler:
        """aiohttp times only the silence after a request, not that before the first."""
        assert runner.server
        handler = runner.server()
        loop.call_later(min(idle_s, _FIRST_REQUEST_S), _close_if_unused, handler)
        return handler

    server = await loop.create_server(connect, sock=listener, ssl=tls, backlog=_BACKLOG)
    try:
        yield server
    finally:
        server.close()
        await runner.cleanup()


def _close_if_unused(handler: web.RequestHandler) -> None:
    if not handler._request_count:
        handler.force_close()


def _require_admin(caller: Caller) -> None:
    if not (caller.grant and caller.grant.key.admin):
        raise RequestError(
            Code.PERMISSION_DENIED, "this needs an admin key; see `headrace key create`"
        )


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
