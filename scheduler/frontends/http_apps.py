"""The applications of the two HTTP ports: the APIs on one, Prometheus on the other."""

from collections.abc import Awaitable, Callable, Iterable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from headrace.core.errors import Code, HeadraceError, RequestError
from headrace.scheduler.access.gate import Gate
from headrace.scheduler.access.grants import Grant
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.frontends.exchange import error_response, guarded
from headrace.scheduler.frontends.openai.api import OpenAiApi
from headrace.scheduler.frontends.service import Service
from headrace.scheduler.frontends.triton.http_api import TritonApi
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.telemetry.metrics import fleet_metrics
from headrace.scheduler.telemetry.status import fleet_status


def api_app(service: Service) -> web.Application:
    async def ready(_: web.Request) -> web.Response:
        return web.Response(status=200 if service.ready else 503)

    async def status(_: web.Request, caller: Caller) -> web.Response:
        if caller.grant:
            _require_admin(caller.grant)
        return web.json_response(fleet_status(service.pipeline, ready=service.ready))

    async def reload(_: web.Request, caller: Caller) -> web.Response:
        _require_admin(caller.grant)
        try:
            await service.reload()
        except HeadraceError as error:
            raise RequestError(Code.FAILED_PRECONDITION, str(error)) from None
        return web.json_response({"reloaded": True})

    async def unknown(request: web.Request) -> web.Response:
        return error_response(request, RequestError(Code.NOT_FOUND, "there is no such route"))

    app = web.Application(client_max_size=service.pipeline.config.gateway.max_message_mb << 20)
    routes = OpenAiApi(service).routes() | TritonApi(service).routes()
    for route, handler in (routes | {"GET /status": status, "POST /admin/reload": reload}).items():
        method, path = route.split()
        app.router.add_route(method, path, guarded(service, handler))
    app.router.add_get("/v2/health/live", _live)
    app.router.add_get("/v2/health/ready", ready)
    app.router.add_route("*", "/{rest:.*}", unknown)
    return app


def metrics_app(
    fleet: Fleet, gate: Callable[[], Gate], collect: Callable[[], Awaitable[Iterable[Metric]]]
) -> web.Application:
    """Where there are keys, only an admin key is shown the replicas' addresses."""

    def refusal_of_addresses(request: web.Request) -> RequestError | None:
        try:
            if grant := gate().authenticate(request.headers.get("Authorization")):
                _require_admin(grant)
        except RequestError as error:
            return error
        return None

    async def page(request: web.Request) -> web.Response:
        of_requests = await collect()
        of_fleet = fleet_metrics(fleet, shows_addresses=refusal_of_addresses(request) is None)
        body = generate_latest(_Collected([*of_requests, *of_fleet]))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def targets(request: web.Request) -> web.Response:
        """The replicas' own metrics ports, in the format of Prometheus's http_sd_configs."""
        if refusal := refusal_of_addresses(request):
            return error_response(request, refusal)
        groups = [
            {"targets": [address], "labels": {"replica": name}}
            for name, replica in fleet.replicas.items()
            if (address := replica.spec.metrics_address)
        ]
        return web.json_response(groups)

    app = web.Application()
    app.router.add_get("/metrics", page)
    app.router.add_get("/targets", targets)
    app.router.add_get("/health", _live)
    return app


async def _live(_: web.Request) -> web.Response:
    return web.Response()


def _require_admin(grant: Grant | None) -> None:
    if not (grant and grant.key.admin):
        raise RequestError(
            Code.PERMISSION_DENIED, "this needs an admin key; see `headrace key create`"
        )


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
