"""A fault in the gateway's own code ends one request, and nothing else."""

import logging

from headrace.core.errors import Code, RequestError

logger = logging.getLogger(__name__)


def as_request_error(error: Exception, request_id: str) -> RequestError:
    if isinstance(error, RequestError):
        return error.with_traceback(None)
    # The log gets where it failed, and not the message, which could quote a prompt.
    hidden = RuntimeError(type(error).__name__).with_traceback(error.__traceback__)
    logger.error("request %s failed in the gateway", request_id, exc_info=hidden)
    return RequestError(Code.INTERNAL, "the gateway failed; its log says where")
