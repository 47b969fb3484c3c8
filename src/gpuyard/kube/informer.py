"""A local copy of some objects, kept current by a watch."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from gpuyard.kube.client import Client, Selection, decode_item, identify
from gpuyard.kube.errors import Gone, KubeError, TooManyRequests, Unreachable
from gpuyard.kube.interning import Interner
from gpuyard.kube.kinds import Kind
from gpuyard.kube.objects import Meta

log = logging.getLogger(__name__)

T = TypeVar("T")


class Informer(Generic[T]):
    """Objects by key: `name`, or `namespace/name`.

    `on_change` gets the key of each object that comes, goes, or changes in a field of `into` other
    than its resource version. An object that stops fitting `into` keeps its last good value.
    `synced` is set by the first complete list, and stays set. Values share their parts, so
    never change one.
    """

    def __init__(
        self,
        client: Client,
        kind: Kind,
        into: type[T],
        *,
        namespace: str | None = None,
        labels: str | None = None,
        fields: str | None = None,
        on_change: Callable[[str], None] | None = None,
    ) -> None:
        self.synced = asyncio.Event()
        self._client = client
        self._into = into
        self._selection = Selection(kind, into, namespace, labels, fields)
        self._on_change = on_change or (lambda key: None)
        self._objects: dict[str, T] = {}
        self._shared = Interner()
        self._version = ""  # Where to resume. Empty when a list must come first.
        self._complaint = ""
        self._refusals = 0

    def get(self, key: str) -> T | None:
        return self._objects.get(key)

    def values(self) -> list[T]:
        return list(self._objects.values())

    async def run(self) -> None:
        """Runs until cancelled. API trouble, a missing CRD included, is logged and outlasted."""
        while True:
            started = time.monotonic()
            try:
                if not self._version:
                    await self._list()
                await self._client.watch(self._selection, self._version, self._take)
            except KubeError as error:
                self._note(error)
            else:
                self._complaint, self._refusals = "", 0
            # A server that is away is not burdened by a try each second, and one that is starting
            # refuses for only a few. One that goes on refusing is asked less and less often.
            interval = min(max(self._refusals / 10, 1), 10) * random.uniform(0.5, 1)
            spread = random.uniform(0, 0.2)
            await asyncio.sleep(max(started + interval - time.monotonic(), spread))

    def _note(self, error: KubeError) -> None:
        if not isinstance(error, Unreachable):
            self._refusals += 1
        if not isinstance(error, Unreachable | TooManyRequests):
            self._version = ""
        if not isinstance(error, Gone) and error.message != self._complaint:
            log.warning("%s Trying again.", error.message)
            self._complaint = error.message

    async def _list(self) -> None:
        """Replaces everything at once, which is how deletions that we missed come to light."""
        old, new = self._objects, {}
        async for version, items in self._client.pages(self._selection):  # noqa: B007
            for raw in items:
                key, _ = identify(raw)
                if (value := self._decode(key, raw)) is not None:
                    new[key] = value
        self._objects, self._version = new, version
        self.synced.set()
        for key in old | new:
            if _differ(old.get(key), new.get(key)):
                self._on_change(key)

    def _take(self, event: str, raw: msgspec.Raw) -> None:
        key, self._version = identify(raw)
        self._complaint, self._refusals = "", 0
        old = self._objects.get(key)
        if event == "DELETED":
            self._objects.pop(key, None)
        elif event != "BOOKMARK" and (value := self._decode(key, raw)) is not None:
            self._objects[key] = value
        if _differ(old, self._objects.get(key)):
            self._on_change(key)

    def _decode(self, key: str, raw: msgspec.Raw) -> T | None:
        value = decode_item(self._selection.kind, raw, self._into)
        return self._objects.get(key) if value is None else self._shared(value)


def _differ(old: Any, new: Any) -> bool:
    if old is not None and isinstance(meta := getattr(new, "metadata", None), Meta):
        new = replace(new, metadata=replace(meta, resource_version=old.metadata.resource_version))
    return bool(old != new)
