"""The Kubernetes API client: get, list, watch, apply, patch, create, delete and evict."""

import builtins
import logging
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Self, TypeVar
from urllib.parse import quote

import msgspec

from gpuyard.kube import kinds
from gpuyard.kube.connection import Connection
from gpuyard.kube.errors import Conflict, KubeError, NotFound, refusal
from gpuyard.kube.kinds import Kind
from gpuyard.kube.objects import KubeStruct, MetadataOnly
from gpuyard.kube.transport import JSON, Request, Transport, lines

log = logging.getLogger(__name__)

T = TypeVar("T")

_PAGE_SIZE = 250
_CONFLICT_ATTEMPTS = 10
# The server ends each watch after a time in this range, so that clients do not reconnect together.
_WATCH_SECONDS = (180, 300)


class Selection(NamedTuple):
    """The objects that a list or a watch selects, and the type to decode them into."""

    kind: Kind
    into: type
    namespace: str | None = None
    labels: str | None = None
    fields: str | None = None

    def request(self, verb: Literal["list", "watch"], query: Mapping[str, str]) -> Request:
        query = {"labelSelector": self.labels or "", "fieldSelector": self.fields or "", **query}
        form = "PartialObjectMetadataList" if verb == "list" else "PartialObjectMetadata"
        return Request(
            f"{verb} {self.kind.plural}",
            "GET",
            self.kind.path(namespace=self.namespace),
            {name: value for name, value in query.items() if value},
            accept=f"{JSON};as={form};g=meta.k8s.io;v=v1" if self.into is MetadataOnly else JSON,
        )


class _ListMeta(KubeStruct, frozen=True):
    resource_version: str = ""
    more: str = msgspec.field(default="", name="continue")


class _Page(KubeStruct, frozen=True):
    metadata: _ListMeta
    items: tuple[msgspec.Raw, ...] | None


class _Event(KubeStruct, frozen=True):
    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK", "ERROR"]
    object: msgspec.Raw


class _Version(KubeStruct, frozen=True):
    git_version: str


class _GroupVersion(KubeStruct, frozen=True):
    version: str = ""
    group_version: str = ""


class _Group(KubeStruct, frozen=True):
    versions: tuple[_GroupVersion, ...] = ()


class _Groups(KubeStruct, frozen=True):
    groups: tuple[_Group, ...] = ()


class _Resource(KubeStruct, frozen=True):
    name: str
    kind: str
    namespaced: bool
    verbs: frozenset[str] | None = None


class _Resources(KubeStruct, frozen=True):
    resources: tuple[_Resource, ...] | None = None


class _User(KubeStruct, frozen=True):
    username: str = ""


class _ReviewStatus(KubeStruct, frozen=True):
    user_info: _User


class _Review(KubeStruct, frozen=True):
    status: _ReviewStatus


class Client:
    """An asynchronous client of the API server, for use with `async with`.

    Every call ends within `deadline` seconds, and raises a KubeError if it fails. `manager` is the
    field manager: the name under which the server records the fields that this client writes.
    """

    _transport: Transport

    def __init__(
        self, connection: Connection, manager: str = "gpuyard", *, deadline: float = 30
    ) -> None:
        self._connection = connection
        self._manager = manager
        self._deadline = deadline

    async def __aenter__(self) -> Self:
        self._transport = Transport(self._connection, self._manager)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._transport.close()

    async def version(self) -> str:
        """The server's version, such as `v1.34.3-eks-1a2b3c`."""
        request = Request("read the cluster's version", "GET", "/version")
        return (await self._call(request, _Version)).git_version

    async def versions_of(self, group: str) -> builtins.list[str]:
        """The versions in which an API group is served, with the preferred one first."""
        request = Request(f"discover the API group {group}", "GET", f"/apis/{quote(group, '')}")
        try:
            return [each.version for each in (await self._call(request, _Group)).versions]
        except NotFound:
            return []

    async def kinds_with(self, *verbs: str) -> builtins.list[Kind]:
        """Every kind that supports all of the verbs, once, in the first version that serves it."""
        listed = await self._call(Request("discover the API groups", "GET", "/apis"), _Groups)
        found: dict[tuple[str, str], Kind] = {}
        for api in ["v1", *(each.group_version for g in listed.groups for each in g.versions)]:
            group = api.rpartition("/")[0]
            request = Request(f"discover {api}", "GET", f"/apis/{api}" if group else "/api/v1")
            with suppress(NotFound):  # Its last CRD was just deleted.
                for each in (await self._call(request, _Resources)).resources or ():
                    if "/" not in each.name and set(verbs) <= (each.verbs or set()):
                        kind = Kind(api, each.kind, each.name, each.namespaced)
                        found.setdefault((group, each.name), kind)
        return [*found.values()]

    async def user(self) -> str:
        """The user name that the server derives from this client's credentials."""
        group = "authentication.k8s.io/v1"
        review = {"apiVersion": group, "kind": "SelfSubjectReview"}
        request = Request(
            "learn who you are", "POST", f"/apis/{group}/selfsubjectreviews", {}, review
        )
        return (await self._call(request, _Review)).status.user_info.username

    async def get(self, kind: Kind, name: str, into: type[T], *, namespace: str | None = None) -> T:
        request = Request(f"get {kind.kind} {name}", "GET", kind.path(name, namespace))
        return await self._call(request, into)

    async def get_or_none(
        self, kind: Kind, name: str, into: type[T], *, namespace: str | None = None
    ) -> T | None:
        """Like `get`, but returns None if the object, or its whole kind, does not exist."""
        try:
            return await self.get(kind, name, into, namespace=namespace)
        except NotFound:
            return None

    async def list_or_empty(
        self,
        kind: Kind,
        into: type[T],
        *,
        namespace: str | None = None,
        labels: str | None = None,
        fields: str | None = None,
    ) -> builtins.list[T]:
        """Like `list`, but returns no objects if the cluster does not serve the kind."""
        try:
            return await self.list(kind, into, namespace=namespace, labels=labels, fields=fields)
        except NotFound:
            return []

    async def list(
        self,
        kind: Kind,
        into: type[T],
        *,
        namespace: str | None = None,
        labels: str | None = None,
        fields: str | None = None,
        cached: bool = False,
    ) -> builtins.list[T]:
        """Lists objects, by default in all namespaces. Any that cannot be decoded is left out.

        `cached` reads the API server's watch cache, which may lag, so base no decision on it. For
        custom resources it takes a tenth of the time that a read from etcd takes.
        """
        found, selection = [], Selection(kind, into, namespace, labels, fields)
        async for _, items in self.pages(selection, cached=cached):
            found += [each for raw in items if (each := decode_item(kind, raw, into)) is not None]
        return found

    async def apply(
        self, manifest: Mapping[str, Any], *, subresource: str | None = None, dry_run: bool = False
    ) -> dict[str, Any]:
        """A forced server-side apply. It removes the fields that this manager no longer sends."""
        return await self.apply_into(
            manifest, dict[str, Any], subresource=subresource, dry_run=dry_run
        )

    async def apply_into(
        self,
        manifest: Mapping[str, Any],
        into: type[T],
        *,
        subresource: str | None = None,
        dry_run: bool = False,
    ) -> T:
        """Like `apply`, but decodes only those fields of the stored object that `into` has."""
        kind, metadata = kinds.of(manifest), manifest["metadata"]
        query = {"fieldManager": self._manager, "force": "true"}
        request = Request(
            f"apply {kind.kind} {metadata['name']}",
            "PATCH",
            kind.path(metadata["name"], metadata.get("namespace"), subresource),
            {**query, "dryRun": "All"} if dry_run else query,
            manifest,
            "application/apply-patch+yaml",
        )
        return await self._call(request, into)

    async def patch(
        self,
        kind: Kind,
        name: str,
        patch: Mapping[str, Any],
        *,
        namespace: str | None = None,
        subresource: str | None = None,
        dry_run: bool = False,
    ) -> dict[str, Any]:
        """A JSON merge patch: None removes a key, and a list replaces the whole list."""
        request = Request(
            f"patch {kind.kind} {name}",
            "PATCH",
            kind.path(name, namespace, subresource),
            {"fieldManager": self._manager, **({"dryRun": "All"} if dry_run else {})},
            patch,
            "application/merge-patch+json",
        )
        return await self._call(request, dict[str, Any])

    async def create(self, manifest: Mapping[str, Any], *, dry_run: bool = False) -> dict[str, Any]:
        kind, metadata = kinds.of(manifest), manifest["metadata"]
        request = Request(
            f"create {kind.kind} {metadata.get('name', '')}".rstrip(),
            "POST",
            kind.path(namespace=metadata.get("namespace")),
            {"fieldManager": self._manager, **({"dryRun": "All"} if dry_run else {})},
            manifest,
        )
        return await self._call(request, dict[str, Any])

    async def delete(
        self, kind: Kind, name: str, *, namespace: str | None = None, uid: str | None = None
    ) -> None:
        """Deletes an object if it exists. Raises Conflict if its UID differs from `uid`."""
        options = {"propagationPolicy": "Background", "preconditions": {"uid": uid}}
        path = kind.path(name, namespace)
        request = Request(f"delete {kind.kind} {name}", "DELETE", path, body=options)
        with suppress(NotFound):
            await self._transport.read(request, self._deadline)

    async def evict(self, name: str, *, namespace: str, uid: str | None = None) -> None:
        """Evicts a pod like `delete`, but raises TooManyRequests if a disruption budget refuses."""
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name, "namespace": namespace},
            "deleteOptions": {"preconditions": {"uid": uid}},
        }
        request = Request(
            f"evict Pod {namespace}/{name}",
            "POST",
            kinds.POD.path(name, namespace, "eviction"),
            body=eviction,
            waits_when_throttled=False,
        )
        with suppress(NotFound):
            await self._transport.read(request, self._deadline)

    async def proxy(self, pod: str, port: int, path: str, *, namespace: str, seconds: float) -> str:
        """The body of a pod's response to an HTTP GET through the API server's proxy."""
        url = kinds.POD.path(pod, namespace) + f":{port}/proxy{path}"
        request = Request(f"reach Pod {namespace}/{pod}", "GET", url, accept="*/*")
        return (await self._transport.read(request, seconds)).decode(errors="replace")

    async def log(self, pod: str, *, namespace: str, last: int, previous: bool = False) -> str:
        """The `last` log lines of a pod's only container, or of its `previous` run."""
        query = {"tailLines": str(last), "previous": str(previous).lower(), "timestamps": "true"}
        url = kinds.POD.path(pod, namespace, "log")
        request = Request(f"read the log of Pod {namespace}/{pod}", "GET", url, query)
        return (await self._transport.read(request, self._deadline)).decode(errors="replace")

    async def pages(
        self, selection: Selection, *, cached: bool = False, size: int | None = None
    ) -> AsyncIterator[tuple[str, tuple[msgspec.Raw, ...]]]:
        """Yields each page of a list: the version to watch from, and the undecoded objects."""
        start = {"resourceVersion": "0"} if cached else {}
        while True:
            request = selection.request("list", {"limit": str(size or _PAGE_SIZE), **start})
            page = await self._call(request, _Page)
            yield page.metadata.resource_version, page.items or ()
            if not page.metadata.more:
                return
            start = {"continue": page.metadata.more}

    async def watch(
        self,
        selection: Selection,
        since: str,
        on_event: Callable[[str, msgspec.Raw], None],
        on_open: Callable[[], None] = lambda: None,
    ) -> None:
        """Calls `on_event` with each event's type and raw object, until the watch ends."""
        seconds = random.randint(*_WATCH_SECONDS)
        query = {
            "watch": "true",
            "resourceVersion": since,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        request = selection.request("watch", query)
        async with self._transport.open(request, seconds + self._deadline) as response:
            on_open()
            async for line in lines(response.content.iter_any()):
                event = decode(request.action, line, _Event)
                if event.type == "ERROR":
                    raise refusal(request.action, bytes(event.object))
                on_event(event.type, event.object)

    async def _call(self, request: Request, into: type[T]) -> T:
        return decode(request.action, await self._transport.read(request, self._deadline), into)


async def retry_on_conflict(attempt: Callable[[], Awaitable[T]]) -> T:
    """Calls `attempt` until it raises no Conflict, at most ten times, and returns its result.

    `attempt` must read the object again each time, and pin its write to the version that it read.
    """
    for _ in range(_CONFLICT_ATTEMPTS - 1):
        with suppress(Conflict):
            return await attempt()
    return await attempt()


def decode(action: str, data: bytes | msgspec.Raw, into: type[T]) -> T:
    """Decodes a response, or raises a KubeError that begins "Cannot `action`"."""
    try:
        return msgspec.json.decode(data, type=into)
    except (ValueError, RecursionError) as error:
        raise KubeError(
            f"Cannot {action}: the answer is not what was expected: {error}.",
            "Check that the address is that of a Kubernetes API server.",
        ) from error


def decode_item(kind: Kind, raw: msgspec.Raw, into: type[T]) -> T | None:
    """Decodes an object, or warns and returns None, so that one bad object hides no others."""
    try:
        return msgspec.json.decode(raw, type=into)
    except (ValueError, RecursionError) as error:
        log.warning("Ignoring %s %s: %s", kind.kind, identify(raw)[0], error)
        return None


class _Names(KubeStruct, frozen=True):
    name: str = ""
    namespace: str = ""
    resource_version: str = ""


class _Identity(KubeStruct, frozen=True):
    metadata: _Names


def identify(raw: msgspec.Raw) -> tuple[str, str]:
    """An object's key (`name` or `namespace/name`) and its resource version."""
    names = decode("identify an object", raw, _Identity).metadata
    return f"{names.namespace}/{names.name}".lstrip("/"), names.resource_version
