"""The API server's address, and the credentials for it."""

import os
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from gpuyard.kube.errors import KubeError

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass(frozen=True)
class Credentials:
    """The TLS settings, which may hold a client certificate, and a bearer token if there is one."""

    tls: ssl.SSLContext
    token: str = field(default="", repr=False)


@dataclass(frozen=True)
class Connection:
    """How to reach one API server.

    `credentials` is awaited before each request, with True if the server refused the last ones.
    """

    server: str
    credentials: Callable[[bool], Awaitable[Credentials]]
    tls_server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)
    # The kubeconfig context's namespace, for commands that are given none.
    namespace: str = "default"

    @classmethod
    def in_cluster(cls) -> Self:
        """The connection with the service account of the pod that this process runs in."""
        host = os.environ.get("KUBERNETES_SERVICE_HOST")
        port = os.environ.get("KUBERNETES_SERVICE_PORT")
        if not (host and port):
            raise KubeError(
                "KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not both set.",
                "This program runs in a pod; `gpuyard install` starts it there.",
            )
        tls = tls_context(_SERVICE_ACCOUNT / "ca.crt")

        async def credentials(refused: bool) -> Credentials:
            # Kubelet replaces the token before it expires, and the file is in memory.
            return Credentials(tls, read_token(_SERVICE_ACCOUNT / "token"))

        return cls(f"https://{f'[{host}]' if ':' in host else host}:{port}", credentials)

    @classmethod
    def from_files(cls, server: str, *, ca: Path, cert: Path, key: Path) -> Self:
        """A connection with a client certificate, from PEM files."""
        fixed = Credentials(tls_context(ca, cert, key))

        async def credentials(refused: bool) -> Credentials:
            return fixed

        return cls(server, credentials)


def tls_context(
    ca: Path | None, cert: Path | None = None, key: Path | None = None, *, verify: bool = True
) -> ssl.SSLContext:
    """A TLS context that trusts only `ca` or, without a `ca`, the system's authorities."""
    # From Python 3.13, `create_default_context` rejects the CAs of many older clusters.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    what = f"the certificate authority {ca}"
    try:
        if not verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif ca:
            context.load_verify_locations(ca)
        else:
            context.load_default_certs()
        if cert:
            what = f"the client certificate {cert} with the key {key}"
            context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise KubeError(
            f"Cannot load {what}: {error.strerror}.", "It must be in PEM form, with no password."
        ) from error
    return context


def read_token(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError as error:
        raise KubeError(
            f"Cannot read the token file {path}: {error.strerror}.",
            "Check that it is there and readable.",
        ) from error
