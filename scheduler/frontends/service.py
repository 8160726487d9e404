"""What the front ends share: the config in force, and each request's way in and out."""

import asyncio
import itertools
import logging
import re
import secrets
import time
from dataclasses import dataclass
from types import TracebackType

from headrace.core.config.schema import Config
from headrace.core.errors import Code, InvalidRequest, RequestError, quote, suggest
from headrace.core.names import PRIORITIES
from headrace.scheduler.access.gate import Gate
from headrace.scheduler.access.keys import KeyFile
from headrace.scheduler.access.quotas import Quotas
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.catalog import Catalog, Codecs
from headrace.scheduler.pipeline.operations.tensors import Passthrough
from headrace.scheduler.pipeline.serve import Dispatcher
from headrace.scheduler.placement.affinity import Sequences
from headrace.scheduler.placement.pools import Placement
from headrace.scheduler.telemetry.metrics import Metrics
from headrace.scheduler.telemetry.shadows import Shadows
from headrace.scheduler.telemetry.tracing import Tracing

logger = logging.getLogger("headrace.requests")

UNKNOWN_MODEL = "(unknown)"

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_TENANT_CHARS = 64
_QUIET_CODES = ("OK", "CANCELLED")


@dataclass(frozen=True, slots=True)
class Setup:
    """All that a reload replaces. It is checked whole before any of it is used."""

    config: Config
    codecs: Codecs
    keys: KeyFile | None = None


class Service:
    def __init__(self, setup: Setup, fleet: Fleet, quotas: Quotas) -> None:
        settings = setup.config.gateway
        self.fleet = fleet
        self.placement = Placement(setup.config, fleet, quotas)
        self.shadows = Shadows(self.placement)
        self.metrics = Metrics(self.placement, self.shadows)
        self.passthrough = Passthrough(
            lambda: self.config, Sequences(fleet), self.placement, self.metrics
        )
        self.tracing = Tracing(settings.otlp_endpoint) if settings.otlp_endpoint else None
        self.leaving = False
        """It says that it is not ready, and serves on while load balancers notice."""
        self.closed = False
        self._quotas = quotas
        self._id_prefix, self._ids = secrets.token_hex(6), itertools.count()
        self.configure(setup)

    def configure(self, setup: Setup) -> None:
        """Requests under way keep the dispatcher that they began with."""
        self.config = config = setup.config
        self.catalog = Catalog(config, setup.codecs, self.fleet)
        self.dispatcher = Dispatcher(
            config, self.catalog, self.placement, self.metrics, self.shadows
        )
        self.gate = Gate(config, setup.keys, self._quotas)
        self.placement.configure(config)

    @property
    def ready(self) -> bool:
        return self.catalog.can_serve and not self.leaving

    def request_id(self, given: str | None) -> str:
        return (
            given
            if given and _REQUEST_ID.fullmatch(given)
            else f"{self._id_prefix}-{next(self._ids)}"
        )

    def caller(
        self,
        authorization: str | None,
        request_id: str,
        traceparent: str | None,
        timeout_s: float | None = None,
    ) -> Caller:
        try:
            grant = self.gate.authenticate(authorization)
        except RequestError as error:
            self.metrics.requests[UNKNOWN_MODEL, error.code.name] += 1
            raise
        limit_s, now_s = self.config.gateway.request_timeout_s, time.monotonic()
        deadline_s = now_s + (limit_s if timeout_s is None else min(limit_s, timeout_s))
        caller = Caller(now_s, deadline_s, request_id, grant, traceparent)
        if grant:
            caller.tenant, caller.priority, caller.salt = (
                grant.key.tenant,
                grant.key.priority,
                grant.salt,
            )
            caller.inside_only = caller.tenant in self.gate.inside_only
        return caller

    def label(self, caller: Caller, tenant: str, priority: str, session: str) -> None:
        """A request may name its tenant and its priority, unless its key has."""
        named = next((each for each in PRIORITIES if each == priority), None)
        if priority and not named:
            raise InvalidRequest(
                f"priority_class is {quote(priority)}; {suggest(priority, PRIORITIES)}"
            )
        caller.tenant = caller.tenant or tenant[:_TENANT_CHARS].encode(errors="replace").decode()
        caller.priority = caller.priority or named
        caller.session = session


class Visit:
    """A `with` block around one request: it is admitted, and however it ends, accounted for."""

    __slots__ = ("_caller", "_label", "_name", "_service", "_span")

    def __init__(self, service: Service, name: str, caller: Caller) -> None:
        self._service = service
        self._name = name
        self._label = name if name in service.catalog else UNKNOWN_MODEL
        self._caller = caller
        self._span = None

    def __enter__(self) -> None:
        service, caller = self._service, self._caller
        service.metrics.in_flight[self._label] += 1
        if service.tracing:
            attributes = {
                "headrace.request_id": caller.request_id,
                "headrace.tenant": caller.tenant,
            }
            self._span = service.tracing.start(self._label, caller.traceparent, attributes)
        try:
            if service.closed:
                raise RequestError(Code.UNAVAILABLE, "this gateway is shutting down")
            service.catalog.require(self._name, caller.grant)
            if caller.grant:
                caller.grant.admit()
        except RequestError as error:
            self._account(error.code.name)
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None:
            self._account("OK")
        elif isinstance(error, RequestError):
            self._account(error.code.name)
        elif isinstance(error, asyncio.CancelledError | GeneratorExit | ConnectionError):
            self._account(Code.CANCELLED.name)
        else:
            self._account(Code.INTERNAL.name)
            # Where it failed, and not its message, which could quote a prompt.
            hidden = RuntimeError(type(error).__name__).with_traceback(trace)
            logger.error(
                "request %s failed in the gateway", self._caller.request_id, exc_info=hidden
            )
            raise RequestError(Code.INTERNAL, "the gateway failed; its log says where") from None

    def _account(self, code: str) -> None:
        service, caller, label = self._service, self._caller, self._label
        elapsed_s = caller.elapsed_s
        service.metrics.in_flight[label] -= 1
        service.metrics.requests[label, code] += 1
        service.metrics.seconds[label, code] += elapsed_s
        if service.tracing:
            service.tracing.end(self._span, code)
        if code not in _QUIET_CODES or service.config.gateway.log_requests == "all":
            fields = {
                "request_id": caller.request_id,
                "model": label,
                "code": code,
                "ms": round(elapsed_s * 1000, 1),
                "key": caller.grant.name if caller.grant else None,
            }
            logger.info("request", extra={"fields": fields})
