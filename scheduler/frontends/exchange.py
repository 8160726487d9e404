"""What every HTTP route needs: the caller, the body, and an error's shape."""

import asyncio
import json
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakKeyDictionary

from aiohttp import web

from headrace.core.config.gateway import GatewaySettings
from headrace.core.errors import Code, InvalidRequest, Overloaded, RequestError
from headrace.scheduler.access.gate import is_loopback
from headrace.scheduler.frontends.service import Service, label
from headrace.scheduler.pipeline.caller import Caller

Json = dict[str, Any]
Handler = Callable[[web.Request, Caller], Awaitable[web.StreamResponse]]
Route = Callable[[web.Request], Awaitable[web.StreamResponse]]

MAX_JSON_DEPTH = 64
REQUEST_ID = "X-Request-Id"

_BODY_TIMEOUT_S = 60
_LABELS = ("X-Tenant", "X-Priority-Class", "X-Session-Id")
_TOO_DEEP: Any = object()
_STATUSES = {
    Code.DEADLINE_EXCEEDED: (504, "server_error"),
    Code.FAILED_PRECONDITION: (400, "invalid_request_error"),
    Code.INVALID_ARGUMENT: (400, "invalid_request_error"),
    Code.NOT_FOUND: (404, "invalid_request_error"),
    Code.PERMISSION_DENIED: (403, "permission_error"),
    Code.RESOURCE_EXHAUSTED: (429, "rate_limit_error"),
    Code.UNAUTHENTICATED: (401, "authentication_error"),
    Code.UNAVAILABLE: (503, "server_error"),
    Code.UNIMPLEMENTED: (501, "invalid_request_error"),
}


_retires_s: WeakKeyDictionary[asyncio.Task[None], float] = WeakKeyDictionary()
"""By each connection's task: when its client is asked to reconnect, and so to find new gateways."""


class TooLarge(InvalidRequest):
    pass


def guarded(service: Service, handler: Handler) -> Route:
    pipeline = service.pipeline
    age_s = pipeline.config.gateway.max_connection_age_s

    async def route(request: web.Request) -> web.StreamResponse:
        headers = request.headers
        _retires_s.setdefault(request.task, time.monotonic() + age_s)
        request_id = service.request_id(headers.get(REQUEST_ID))
        service.open_http_requests += 1
        try:
            if pipeline.gate.is_open:
                _refuse_web_pages(request, pipeline.config.gateway)
            key, traceparent = headers.get("Authorization"), headers.get("traceparent")
            response = await handler(request, service.caller(key, request_id, traceparent))
        except RequestError as error:
            response = error_response(request, error)
        finally:
            service.open_http_requests -= 1
        if not response.prepared:
            finish_head(service, request, response, request_id)
        return response

    return route


def finish_head(
    service: Service, request: web.Request, response: web.StreamResponse, request_id: str
) -> None:
    response.headers[REQUEST_ID] = request_id
    if service.leaving or time.monotonic() > _retires_s[request.task]:
        response.force_close()


def read_labels(request: web.Request, caller: Caller) -> None:
    if any(labels := [request.headers.get(each, "") for each in _LABELS]):
        label(caller, *labels)


def error_body(request: web.Request, error: RequestError) -> Json:
    """OpenAI's shape under /v1, and Triton's elsewhere."""
    if not request.path.startswith("/v1"):
        return {"error": str(error)}
    kind = _STATUSES.get(error.code, (500, "server_error"))[1]
    code = "model_not_found" if error.code is Code.NOT_FOUND else error.code.name.lower()
    found = {
        "message": str(error),
        "type": kind,
        "param": error.param,
        "code": error.reason or code,
    }
    return {"error": found}


def error_response(request: web.Request, error: RequestError) -> web.Response:
    status = 413 if isinstance(error, TooLarge) else _STATUSES.get(error.code, (500,))[0]
    response = web.json_response(error_body(request, error), status=status)
    if isinstance(error, Overloaded):
        response.headers["Retry-After"] = str(math.ceil(error.retry_after_s))
        response.headers["Retry-After-Ms"] = str(math.ceil(error.retry_after_s * 1000))
    elif error.code is Code.UNAUTHENTICATED:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


async def read_json(request: web.Request) -> Json:
    limit = request.client_max_size
    try:
        if (request.content_length or 0) > limit:
            raise web.HTTPRequestEntityTooLarge(limit, request.content_length or 0)
        if request.content.is_eof():
            raw = await request.read()
        else:
            raw = await asyncio.wait_for(request.read(), _BODY_TIMEOUT_S)
        body = json.loads(raw)
    except web.HTTPRequestEntityTooLarge:
        raise TooLarge(f"the body is over {limit >> 20} MB") from None
    except TimeoutError:
        raise InvalidRequest(f"the body did not arrive within {_BODY_TIMEOUT_S} s") from None
    except RecursionError:
        body, raw = _TOO_DEEP, b""
    except (ValueError, web.RequestPayloadError):
        raise InvalidRequest("the body is not valid JSON") from None
    if body is _TOO_DEEP or (raw.count(b"[") + raw.count(b"{") > MAX_JSON_DEPTH and _is_deep(body)):
        raise InvalidRequest(f"the JSON is nested more than {MAX_JSON_DEPTH} deep")
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a JSON object")
    return body


def _is_deep(body: Any) -> bool:
    level = [body]
    for _ in range(MAX_JSON_DEPTH):
        inside = (
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        )
        if not (
            level := [each for items in inside for each in items if isinstance(each, dict | list)]
        ):
            return False
    return True


def _refuse_web_pages(request: web.Request, settings: GatewaySettings) -> None:
    """With no keys, any site that the operator visits could call us, or rebind its name to us."""
    host = request.headers.get("Host", "localhost")
    name = host if host.endswith("]") else host.rpartition(":")[0] or host
    rebound = is_loopback(settings.host) and not is_loopback(name)
    if "Origin" in request.headers or (rebound and not settings.allow_anonymous):
        message = "a gateway with no keys answers no web page, and only under the name localhost"
        raise RequestError(Code.PERMISSION_DENIED, message)
