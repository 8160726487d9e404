"""What one key may do, and what it has used.

Tokens are known only once they are made. A key that paid afterwards could open any number of
answers first. So a request reserves the most that it should use, and gets back the rest as it ends.
"""

from headrace.core.errors import Overloaded
from headrace.scheduler.access.keys import Key
from headrace.scheduler.access.quotas import Quotas, id_of

_TOP_UP_TOKENS = 64
_RESERVED_WAIT_S = 1.0


class Grant:
    def __init__(
        self,
        name: str,
        key: Key,
        quotas: Quotas,
        gateways: int,
        *,
        salt: str,
        inside_only: bool,
        has_neighbours: bool,
    ) -> None:
        self.name = name
        self.key = key
        self.salt = salt
        """Not empty where this tenant's prompts must not meet another's in a prefix cache."""
        self.inside_only = inside_only
        self.has_neighbours = has_neighbours
        """Whether the key file has other tenants."""
        self._quotas = quotas
        self._requests_per_minute = (key.requests_per_minute or 0) / gateways
        self._requests = id_of(f"requests {key.sha256}")
        self._tokens = None
        if key.tokens_per_minute:
            self._tokens = _TokenLimit(key, key.tokens_per_minute / gateways, quotas)

    def allows(self, model: str) -> bool:
        return self.key.models is None or model in self.key.models

    def admit(self) -> None:
        if self._tokens:
            self._tokens.require_some()
        per_minute = self._requests_per_minute
        if per_minute and (wait_s := self._quotas.take(self._requests, per_minute, 1)):
            raise Overloaded("this key is over its limit of requests", wait_s)

    def reserve(self, tokens: int) -> "Reservation | None":
        """None for a key with no limit on tokens."""
        return Reservation(self._tokens, tokens) if self._tokens else None


class _TokenLimit:
    """Two counts of one limit: the tokens used, and those with the open reservations added."""

    def __init__(self, key: Key, per_minute: float, quotas: Quotas) -> None:
        self._quotas = quotas
        self._used = id_of(f"tokens {key.sha256}"), per_minute
        self._booked = id_of(f"booked tokens {key.sha256}"), per_minute

    def require_some(self) -> None:
        if wait_s := self._quotas.overdraw(*self._used, 0):
            raise Overloaded("this key is over its limit of tokens", wait_s)

    def book(self, tokens: int) -> None:
        if wait_s := self._quotas.overdraw(*self._booked, tokens):
            raise Overloaded(
                "this key's open requests may use the rest of its limit of tokens",
                min(wait_s, _RESERVED_WAIT_S),
            )

    def adjust(self, *, booked: int, used: int = 0) -> None:
        self._quotas.adjust(*self._booked, booked)
        if used:
            self._quotas.adjust(*self._used, used)


class Reservation:
    __slots__ = ("_limit", "tokens")

    def __init__(self, limit: _TokenLimit, tokens: int) -> None:
        limit.book(tokens)
        self._limit = limit
        self.tokens = tokens

    def cover(self, used_tokens: int) -> None:
        """An answer with no stated end may outgrow its reservation."""
        if used_tokens > self.tokens:
            more = used_tokens - self.tokens + _TOP_UP_TOKENS
            self._limit.adjust(booked=more)
            self.tokens += more

    def settle(self, used_tokens: int) -> None:
        self._limit.adjust(booked=used_tokens - self.tokens, used=used_tokens)
