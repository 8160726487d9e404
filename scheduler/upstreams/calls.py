"""What the gateway needs of any upstream: one request's answer, read piece by piece."""

from typing import Protocol, TypeVar

Piece_co = TypeVar("Piece_co", covariant=True)


class Call(Protocol[Piece_co]):
    tokens: int
    """So far. It stays 0 where the upstream does not say."""

    async def read(self) -> Piece_co | None:
        """None once the answer is whole. Every failure is a RequestError."""

    def abandon(self, reason: str = "") -> None:
        """End the call. A `read` that is waiting on it raises Lost. Never raises itself."""
