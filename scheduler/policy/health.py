"""Whether a replica deserves requests, and whether a failed request deserves another try.

Health follows progress. A hung server can answer every health check and show a GPU at 100%, and a
busy one can refuse for a while and be perfectly well.
"""

import enum
import math

from headrace.core.errors import Code, RequestError

_FAILURES_TO_EJECT = 3
_FIRST_REST_S = 0.5
_LONGEST_REST_S = 30.0

_RETRY_SHARE = 0.2
_RETRIES_PER_S = 10.0
_SAVED_RETRIES = 100.0


class Fault(enum.Enum):
    CLIENT = enum.auto()
    """It counts neither for nor against the replica, and would fail anywhere."""
    BUSY = enum.auto()
    SERVER = enum.auto()
    LOST = enum.auto()
    """The replica died or stalled, perhaps because of this very request."""
    UNREACHED = enum.auto()


class Lost(RequestError):
    """A replica's connection failed. Triton says UNAVAILABLE for a full queue too, unlike this."""

    def __init__(self, message: str, *, reached: bool = True) -> None:
        super().__init__(Code.UNAVAILABLE, message)
        self.reached = reached


def classify(error: RequestError) -> Fault:
    if isinstance(error, Lost):
        return Fault.LOST if error.reached else Fault.UNREACHED
    # TensorRT-LLM reports a full queue as INTERNAL, and only its text tells.
    if error.code in (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED) or "maximum queue size" in str(
        error
    ):
        return Fault.BUSY
    return Fault.SERVER if error.code in (Code.INTERNAL, Code.CANCELLED) else Fault.CLIENT


class Health:
    """Of one model on one replica."""

    __slots__ = ("_failures", "_rest_s", "ejected", "probe_at_s", "progress_s", "resting_until_s")

    def __init__(self) -> None:
        self.progress_s = -math.inf
        """When it last answered anything, or was last given work while it had none."""
        self.ejected = False
        self.probe_at_s = 0.0
        self.resting_until_s = 0.0
        """As it asked with Retry-After. Until then it gets nothing, even if it is the only one."""
        self._failures = 0
        self._rest_s = _FIRST_REST_S

    def succeeded(self) -> None:
        self._failures = 0

    def failed(self, now_s: float) -> bool:
        """Say whether that has ejected it."""
        self._failures += 1
        if self._failures >= _FAILURES_TO_EJECT and not self.ejected:
            self.eject(now_s)
            return True
        return False

    def eject(self, now_s: float) -> None:
        """It rests for longer each time, unless it has been well for a good while."""
        if now_s - self.probe_at_s > _LONGEST_REST_S:
            self._rest_s = _FIRST_REST_S
        self.ejected, self.probe_at_s = True, now_s + self._rest_s
        self._rest_s = min(2 * self._rest_s, _LONGEST_REST_S)

    def restore(self, now_s: float) -> None:
        self.ejected, self.progress_s, self._failures = False, now_s, 0


class RetryBudget:
    """Retries are limited to a share of requests, or they would finish off a struggling fleet."""

    __slots__ = ("_balance", "_counted_s")

    def __init__(self) -> None:
        self._balance = _SAVED_RETRIES
        self._counted_s = -math.inf

    def earn(self) -> None:
        if self._balance < _SAVED_RETRIES:
            self._balance += _RETRY_SHARE

    def spend(self, now_s: float) -> bool:
        earned = (now_s - self._counted_s) * _RETRIES_PER_S
        self._balance, self._counted_s = min(self._balance + earned, _SAVED_RETRIES), now_s
        if self._balance < 1:
            return False
        self._balance -= 1
        return True
