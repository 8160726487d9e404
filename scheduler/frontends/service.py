"""What the front ends share."""

import itertools
import re
import secrets
import time
from collections.abc import Awaitable, Callable

from headrace.core.errors import InvalidRequest, RequestError, quote, suggest
from headrace.core.names import PRIORITIES
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.serve import Pipeline
from headrace.scheduler.telemetry.metrics import Metrics

Reload = Callable[[], Awaitable[None]]
"""It returns once the new config is in force in every worker, or raises HeadraceError."""

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_TENANT_CHARS = 64


class Service:
    """Turns a request's headers into a Caller, and knows whether the gateway is draining."""

    def __init__(self, pipeline: Pipeline, metrics: Metrics, reload: Reload) -> None:
        self.pipeline = pipeline
        self.metrics = metrics
        self.reload = reload
        self.leaving = False
        """It says that it is not ready, and serves on while load balancers notice."""
        self.closed = False
        """It has stopped listening, and waits for what is open."""
        self.on_close: set[Callable[[], None]] = set()
        self.open_http_requests = 0
        self._id_prefix, self._ids = secrets.token_hex(6), itertools.count()

    @property
    def ready(self) -> bool:
        return self.pipeline.catalog.can_serve and not self.leaving

    def close(self) -> None:
        self.closed = True
        for tell in list(self.on_close):
            tell()

    def request_id(self, given: str | None) -> str:
        if given and _REQUEST_ID.fullmatch(given):
            return given
        return f"{self._id_prefix}-{next(self._ids)}"

    def caller(
        self,
        authorization: str | None,
        request_id: str,
        traceparent: str | None,
        timeout_s: float | None = None,
    ) -> Caller:
        pipeline, now_s = self.pipeline, time.monotonic()
        limit_s = pipeline.config.gateway.request_timeout_s
        deadline_s = now_s + (limit_s if timeout_s is None else min(limit_s, timeout_s))
        caller = Caller(now_s, deadline_s, request_id, None, traceparent)
        try:
            if grant := pipeline.gate.authenticate(authorization):
                caller.hold(grant)
        except RequestError as error:
            pipeline.refuse("", caller, error)
            raise
        return caller


def label(caller: Caller, tenant: str, priority: str, session: str) -> None:
    """A request may name its tenant and its priority, unless its key has."""
    named = next((each for each in PRIORITIES if each == priority), None)
    if priority and not named:
        raise InvalidRequest(
            f"priority_class is {quote(priority)}; {suggest(priority, PRIORITIES)}"
        )
    caller.tenant = caller.tenant or tenant[:_TENANT_CHARS].encode(errors="replace").decode()
    caller.priority = caller.priority or named
    caller.session = session or caller.session
