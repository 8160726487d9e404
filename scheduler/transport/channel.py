"""What the gateway needs of a connection to a replica.

Replies are pushed. A transport hands a receiver all that one read brought, and never calls it
from inside the method that began the call.
"""

from typing import Protocol

from headrace.core.errors import Code, RequestError

LINGER_S = 1.0


class Lost(RequestError):
    """The connection failed. A server's own UNAVAILABLE is a plain RequestError."""

    def __init__(
        self, message: str = "the replica is unreachable", *, reached: bool = True
    ) -> None:
        super().__init__(Code.UNAVAILABLE, message)
        self.reached = reached
        """Whether the request may have arrived."""


class Receiver(Protocol):
    def received(self, messages: list[bytes]) -> None: ...

    def ended(self, error: RequestError | None) -> None:
        """Called once, unless the stream was cancelled or released first."""


class Stream(Protocol):
    """One call under way."""

    def cancel(self) -> None:
        """Tell the server to stop."""

    def release(self) -> None:
        """The server has said its last. It gets LINGER_S to end the call, and is then cancelled."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...


class DuplexStream(Stream, Protocol):
    def write(self, message: bytes) -> None:
        """Messages are sent in order. Releasing the stream tells the server that none follow."""


class Channel(Protocol):
    """A gRPC connection. Deadlines are times of `time.monotonic`, and the caller enforces them."""

    def unary(self, method: str, request: bytes, deadline_s: float, to: Receiver) -> Stream:
        """One request, and one response unless it ends in an error."""

    def stream(self, method: str, request: bytes, deadline_s: float, to: Receiver) -> Stream:
        """One request, and any number of responses."""

    def duplex(self, method: str, to: Receiver) -> DuplexStream: ...

    async def query(self, method: str, request: bytes, timeout_s: float) -> bytes:
        """A unary call that is not on a request's path. It raises RequestError."""

    async def close(self, grace_s: float | None = None) -> None: ...
