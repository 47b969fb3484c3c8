"""Connections from kubeconfig files.

kubernetes_asyncio runs exec plugins, and nothing else: it lets the last file's current-context win
where kubectl takes the first, which would aim a command at the wrong cluster.
"""

import asyncio
import base64
import ipaddress
import logging
import os
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import msgspec

from gpuyard.config import document
from gpuyard.errors import GpuyardError
from gpuyard.kube.connection import Connection, Credentials, read_token, tls_context
from gpuyard.kube.errors import KubeError

T = TypeVar("T")

_LARGEST_FILE = 16 << 20
_RECHECK_SECONDS = 60
_LOGIN_SECONDS = 120
_REPAIR = "Correct the file, or have your cluster's tools write it again."
# Ignoring these would mean acting as somebody other than the user meant.
_UNSUPPORTED = ("as", "as-uid", "as-groups", "username")


class _Cluster(msgspec.Struct, rename="kebab", omit_defaults=True):
    server: str
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    proxy_url: str | None = None


class _Context(msgspec.Struct):
    cluster: str
    user: str | None = None
    namespace: str | int | None = None


class _Entry(msgspec.Struct):
    name: str | int
    cluster: dict[str, Any] | None = None
    context: dict[str, Any] | None = None
    user: dict[str, Any] | None = None


class _File(msgspec.Struct, rename="kebab"):
    current_context: str | int | None = None
    clusters: list[_Entry] | None = None
    contexts: list[_Entry] | None = None
    users: list[_Entry] | None = None


class _Found(NamedTuple):
    place: str
    directory: Path
    settings: dict[str, Any]


def load(path: Path | None = None, context: str | None = None) -> Connection:
    """As kubectl does it: `path`, or else the files in $KUBECONFIG, or else ~/.kube/config."""
    files = {each: read(each) for each in ([path] if path else default_paths())}
    current = (str(each.current_context) for each in files.values() if each.current_context)
    if not (name := context or next(current, "")):
        raise KubeError(
            f"The kubeconfig {_names(files)} is empty or has no current context.",
            "Pass --context, or choose one with `kubectl config use-context`.",
        )
    chosen = _typed(_find(files, "context", name), _Context)
    found = _find(files, "cluster", chosen.cluster)
    cluster = _typed(found, _Cluster)
    if cluster.certificate_authority:
        cluster.certificate_authority = str(found.directory / cluster.certificate_authority)
    server = _url(found, "server", cluster.server)
    proxy = cluster.proxy_url or _ambient_proxy(server)
    # Like kubectl, send no credentials in the clear.
    secure = server.startswith("https")
    user = _user(_find(files, "user", chosen.user)) if chosen.user and secure else {}
    return Connection(
        server,
        _Login(f"context {name!r} of {_names(files)}", cluster, user).credentials,
        cluster.tls_server_name or None,
        _url(found, "proxy", proxy if "://" in proxy else f"http://{proxy}") if proxy else None,
        str(chosen.namespace or "default"),
    )


def default_paths() -> list[Path]:
    listed = [Path(each) for each in os.environ.get("KUBECONFIG", "").split(os.pathsep) if each]
    paths = listed or [Path.home() / ".kube" / "config"]
    # Missing files are skipped, unless there is no other: then reading one gives the error.
    return [each for each in paths if os.path.exists(each)] or paths


def read(path: Path) -> _File:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise KubeError(
            f"Cannot read the kubeconfig {path}: {error.strerror}.",
            "Pass --kubeconfig or set KUBECONFIG. With no cluster, try `gpuyard sandbox up`, and "
            "run commands through `gpuyard sandbox exec`.",
        ) from error
    if len(data) > _LARGEST_FILE:
        raise KubeError(f"The kubeconfig {path} is larger than {_LARGEST_FILE >> 20} MiB.", _REPAIR)
    try:
        found = document.parse(document.decode(data, str(path)), str(path))
        return msgspec.convert(found[0].value if found else {}, _File)
    except GpuyardError as error:
        raise KubeError(f"In the kubeconfig {error.message}", error.next_step) from error
    except msgspec.ValidationError as error:
        raise KubeError(f"The kubeconfig {path} is malformed: {error}.", _REPAIR) from error


def _names(files: dict[Path, _File]) -> str:
    return os.pathsep.join(map(str, files))


def _find(files: dict[Path, _File], what: str, name: str) -> _Found:
    """The first entry of that name."""
    known = set()
    for path, file in files.items():
        for entry in getattr(file, f"{what}s") or ():
            if str(entry.name) == name:
                settings = getattr(entry, what) or {}
                return _Found(f"The {what} {name!r} in {path}", path.absolute().parent, settings)
            known.add(str(entry.name))
    raise KubeError(
        f"The kubeconfig {_names(files)} has no {what} {name!r}.",
        f"It has: {', '.join(sorted(known))}." if known else _REPAIR,
    )


def _typed(found: _Found, into: type[T]) -> T:
    try:
        return msgspec.convert(found.settings, into)
    except msgspec.ValidationError as error:
        raise KubeError(f"{found.place} is malformed: {error}.", _REPAIR) from error


def _url(found: _Found, what: str, url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    raise KubeError(f"{found.place} has a {what} that is not an http or https URL.", _REPAIR)


def _ambient_proxy(server: str) -> str | None:
    """HTTPS_PROXY by kubectl's rules: never for loopback, and NO_PROXY may list networks."""
    url, proxies = urlsplit(server), urllib.request.getproxies_environment()
    for network in ["127.0.0.0/8", "::1", *proxies.get("no", "").split(",")]:
        with suppress(ValueError):
            if ipaddress.ip_address(url.hostname or "") in ipaddress.ip_network(network.strip()):
                return None
    if url.scheme not in proxies or url.hostname == "localhost":
        return None
    return None if urllib.request.proxy_bypass(url.netloc) else proxies[url.scheme]


def _user(found: _Found) -> dict[str, Any]:
    """A user's settings, with paths made absolute."""
    user = {key: value for key, value in found.settings.items() if value}
    for key in ("client-certificate", "client-key", "tokenFile"):
        if key in user:
            user[key] = str(found.directory / str(user[key]))
    match user:
        case {"exec": {"command": str(command)}} if os.path.dirname(command):
            user["exec"] = {**user["exec"], "command": str(found.directory / command)}
        case {"auth-provider": {"name": "oidc", "config": {"id-token": str(token)}}}:
            # Renewing it here would use up a refresh token that kubectl still needs.
            user["token"] = token
            del user["auth-provider"]
    if unsupported := [key for key in (*_UNSUPPORTED, "auth-provider") if key in user]:
        raise KubeError(
            f"{found.place} uses `{unsupported[0]}`, which gpuyard does not support.",
            "Use a context with a token, a client certificate or an exec plugin.",
        )
    return user


class _Login:
    """One user's credentials, renewed when they near their expiry or are refused."""

    def __init__(self, place: str, cluster: _Cluster, user: dict[str, Any]) -> None:
        self._place = place
        self._cluster = cluster
        self._user = user
        self._lock = asyncio.Lock()
        self._loader: Any = None
        self._current: Credentials | None = None
        self._checked = 0.0

    async def credentials(self, refused: bool) -> Credentials:
        async with self._lock:
            if refused:
                self._loader = self._current = None
            if not self._current or time.monotonic() - self._checked > _RECHECK_SECONDS:
                self._current, self._checked = await self._obtain(), time.monotonic()
        if "tokenFile" in self._user:
            return Credentials(self._current.tls, read_token(Path(self._user["tokenFile"])))
        return self._current

    async def _obtain(self) -> Credentials:
        try:
            user = await self._run_plugin() if "exec" in self._user else self._user
            with ExitStack() as scratch:
                tls = tls_context(
                    _pem_file(msgspec.to_builtins(self._cluster), "certificate-authority", scratch),
                    _pem_file(user, "client-certificate", scratch),
                    _pem_file(user, "client-key", scratch),
                    verify=not self._cluster.insecure_skip_tls_verify,
                )
        except KubeError as error:
            raise KubeError(f"In {self._place}: {error.message}", error.next_step) from error
        except Exception as error:  # The library passes on whatever bad settings make it hit.
            late = isinstance(error, TimeoutError)
            cause = "its login program did not finish" if late else str(error).rstrip(".")
            raise KubeError(
                f"Cannot get credentials for {self._place}: {cause}.",
                "Run `kubectl version` with that context, and log in if it asks you to.",
            ) from error
        return Credentials(tls, str(user.get("token", "")).strip())

    async def _run_plugin(self) -> dict[str, Any]:
        """The settings of a plain user who has what the plugin hands out."""
        # Half a second and 35 MiB, so only now.
        from kubernetes_asyncio import client, config

        # It logs the errors that it also raises.
        logging.getLogger(config.__name__).setLevel(logging.CRITICAL)
        loaded = client.Configuration()
        only = {
            "clusters": [{"name": "it", "cluster": {"server": self._cluster.server}}],
            "users": [{"name": "it", "user": self._user}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        }
        async with asyncio.timeout(_LOGIN_SECONDS):
            if self._loader:
                await self._loader.load_and_set(loaded)
            else:
                self._loader = await config.load_kube_config_from_dict(only, "it", loaded)
        return {
            "client-certificate": loaded.cert_file,
            "client-key": loaded.key_file,
            "token": loaded.api_key.get("BearerToken", "").removeprefix("Bearer "),
        }


def _pem_file(settings: dict[str, Any], key: str, scratch: ExitStack) -> Path | None:
    """The ssl module takes a client's key only from a file, so embedded data gets a brief one."""
    if not (data := settings.get(f"{key}-data")):
        return Path(settings[key]) if settings.get(key) else None
    try:
        pem = base64.b64decode(data)
    except (TypeError, ValueError) as error:
        raise KubeError(f"`{key}-data` is not base64.", _REPAIR) from error
    path = Path(scratch.enter_context(TemporaryDirectory()), f"{key}-data")
    path.write_bytes(pem)
    return path
