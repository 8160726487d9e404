"""The gateway's log, for people or for machines."""

import json
import logging
from datetime import UTC, datetime

from headrace.scheduler.pipeline.outcome import Outcome
from headrace.scheduler.policy.retries import Fault

logger = logging.getLogger("headrace.requests")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        pairs = (f"{key}={value}" for key, value in fields.items() if value is not None)
        return " ".join([self.formatTime(record, "%H:%M:%S"), record.message, *pairs])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def log_request(outcome: Outcome) -> None:
    caller = outcome.caller
    if caller.purpose != "served":
        return
    fields = {
        "request_id": caller.request_id,
        "model": outcome.name,
        "code": outcome.code,
        "ms": round(outcome.timing.total_s * 1000, 1),
        "key": caller.grant.name if caller.grant else None,
    }
    for attempt in outcome.attempts:
        if attempt.failure and attempt.failure.fault is not Fault.REFUSED:
            fields |= {"replica": attempt.host.replica.spec.name, "cause": attempt.failure.cause}
    logger.info("request", extra={"fields": fields})


def log_to_stderr(log_format: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("headrace").setLevel(logging.INFO)
    # It would log the bytes of a malformed request, which may hold a key or a prompt.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
