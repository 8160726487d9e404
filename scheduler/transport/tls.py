"""Certificates, for gRPC and for HTTP."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import grpc

from headrace.core.config.gateway import ServerTls
from headrace.core.config.pools import ClientTls
from headrace.core.errors import ConfigError


def tls_from_environment() -> ClientTls | None:
    names = ("ca", "certificate", "private_key")
    given = {
        name: path for name in names if (path := os.environ.get(f"HEADRACE_TLS_{name.upper()}"))
    }
    return ClientTls().model_copy(update=given) if given else None


def server_context(tls: ServerTls) -> ssl.SSLContext:
    with _loading(tls.certificate, tls.private_key, tls.client_ca):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tls.certificate, tls.private_key, password="")
        if tls.client_ca:
            context.load_verify_locations(tls.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    return context


def client_context(tls: ClientTls) -> ssl.SSLContext:
    with _loading(tls.certificate, tls.private_key, tls.ca):
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.certificate:
            context.load_cert_chain(tls.certificate, tls.private_key, password="")
    return context


def server_credentials(tls: ServerTls) -> grpc.ServerCredentials:
    server_context(tls)  # gRPC would only log a bad file, and then fail to bind
    pair = (Path(tls.private_key).read_bytes(), Path(tls.certificate).read_bytes())
    return grpc.ssl_server_credentials([pair], _read(tls.client_ca), bool(tls.client_ca))


def channel_credentials(tls: ClientTls) -> grpc.ChannelCredentials:
    client_context(tls)
    return grpc.ssl_channel_credentials(*map(_read, (tls.ca, tls.private_key, tls.certificate)))


def _read(path: str | None) -> bytes | None:
    return Path(path).read_bytes() if path else None


@contextmanager
def _loading(*paths: str | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        named = ", ".join(filter(None, paths))
        raise ConfigError(f"cannot load the TLS files {named}: {error.strerror}") from None
