"""The two HTTP ports: health and status on one, Prometheus on the other."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from headrace.scheduler.catalog import Catalog
from headrace.scheduler.fleet import Fleet
from headrace.scheduler.metrics import Metrics
from headrace.scheduler.status import fleet_status


def api_app(fleet: Fleet, catalog: Catalog, policy: str) -> web.Application:
    async def live(_: web.Request) -> web.Response:
        return web.Response()

    async def ready(_: web.Request) -> web.Response:
        return web.Response(status=200 if catalog.can_serve else 503)

    async def status(_: web.Request) -> web.Response:
        return web.json_response(fleet_status(fleet, catalog, policy))

    app = web.Application()
    app.router.add_get("/v2/health/live", live)
    app.router.add_get("/v2/health/ready", ready)
    app.router.add_get("/status", status)
    return app


def metrics_app(fleet: Fleet, metrics: Metrics) -> web.Application:
    async def page(_: web.Request) -> web.Response:
        body = generate_latest(metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def targets(_: web.Request) -> web.Response:
        """The replicas' own metrics ports, in the format of Prometheus's http_sd_configs."""
        groups = [
            {"targets": [replica.spec.address.metrics], "labels": {"replica": name}}
            for name, replica in fleet.replicas.items()
        ]
        return web.json_response(groups)

    app = web.Application()
    app.router.add_get("/metrics", page)
    app.router.add_get("/targets", targets)
    return app
