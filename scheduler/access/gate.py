"""From a request's key to what it is granted."""

import functools
import ipaddress
from pathlib import Path

from headrace.core.config.schema import Config
from headrace.core.errors import Code, ConfigError, Overloaded, RequestError
from headrace.scheduler.access.keys import Key, KeyFile, digest
from headrace.scheduler.access.quotas import Quotas


@functools.lru_cache(maxsize=16)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def load_keys(config: Config) -> KeyFile | None:
    """Read a config's keys, and refuse a setup that is open or leaks by accident."""
    settings = config.gateway
    if settings.keys_file is None:
        if not is_loopback(settings.host) and not settings.allow_anonymous:
            raise ConfigError(
                f"anyone who can reach {settings.host} could use this gateway; give it keys with "
                "`headrace key create` and --keys-file, or pass --allow-anonymous"
            )
        return None
    keys = KeyFile.read(Path(settings.keys_file))
    if _separates(config, keys) and (exposed := _shares_prefixes(config)):
        raise ConfigError(
            f"the keys have several tenants, and {exposed} cannot keep their prompts apart, which "
            "timing could reveal; turn its engine.prefix_reuse off, or allow it with "
            "gateway.share_prefix_cache (--share-prefix-cache)"
        )
    return keys


class Grant:
    def __init__(self, name: str, key: Key, quotas: Quotas, gateways: int, *, salted: bool) -> None:
        self.name = name
        self.key = key
        self.salt = key.tenant if salted else ""
        self._quotas = quotas
        self._requests = (
            int(digest(f"requests {key.sha256}")[:15], 16),
            (key.requests_per_minute or 0) / gateways,
        )
        self._tokens = (
            int(digest(f"tokens {key.sha256}")[:15], 16),
            (key.tokens_per_minute or 0) / gateways,
        )

    def allows(self, model: str) -> bool:
        return self.key.models is None or model in self.key.models

    def admit(self) -> None:
        """An answer's length is not known yet, so any allowance of tokens that is left will do."""
        if self._tokens[1] and (wait_s := self._quotas.take(*self._tokens, 1)):
            raise Overloaded("this key is over its limit of tokens", wait_s)
        if self._requests[1] and (wait_s := self._quotas.take(*self._requests, 1)):
            raise Overloaded("this key is over its limit of requests", wait_s)

    def charge(self, tokens: int) -> None:
        if self._tokens[1] and tokens:
            self._quotas.take(*self._tokens, tokens, owing=True)


class Gate:
    def __init__(self, config: Config, keys: KeyFile | None, quotas: Quotas) -> None:
        self.is_open = keys is None
        self.inside_only = (
            {each.tenant for each in keys.keys.values() if each.inside_only} if keys else set()
        )
        salted = bool(keys and _separates(config, keys))
        self._grants = {
            key.sha256: Grant(name, key, quotas, config.gateway.cluster_size, salted=salted)
            for name, key in (keys.keys if keys else {}).items()
        }

    def authenticate(self, authorization: str | None) -> Grant | None:
        if self.is_open:
            return None
        scheme, _, secret = (authorization or "").strip().partition(" ")
        grant = self._grants.get(digest(secret.strip())) if scheme.lower() == "bearer" else None
        if grant is None:
            message = "this needs a valid API key, in the header `authorization: Bearer KEY`"
            raise RequestError(Code.UNAUTHENTICATED, message)
        return grant


def _separates(config: Config, keys: KeyFile) -> bool:
    tenants = {key.tenant for key in keys.keys.values()}
    return len(tenants) > 1 and not config.gateway.share_prefix_cache


def _shares_prefixes(config: Config) -> str | None:
    """Only the built-in engine takes a salt. Of other servers we know what the config says."""
    if not config.pooled:
        return "a fleet that is fronted with no config"
    for name, llm in config.models.items():
        for key, pool in llm.pools.items():
            engine = llm.in_pool(key).engine
            if engine.prefix_reuse and not (pool.is_built and engine.runtime == "torch"):
                return f"models.{name}.pools.{key}"
    return None
