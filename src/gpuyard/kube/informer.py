"""The informer: a local cache of one kind of object, kept current by a list and a watch."""

import asyncio
import logging
import math
import random
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from gpuyard.kube.client import Client, Selection, decode_item, identify
from gpuyard.kube.errors import Gone, KubeError, TooManyRequests, Unreachable
from gpuyard.kube.interning import Interner
from gpuyard.kube.kinds import Kind
from gpuyard.kube.objects import Meta
from gpuyard.runtime.clock import SYSTEM_CLOCK

log = logging.getLogger(__name__)

T = TypeVar("T")

# The server ends every watch after some minutes. Opening the next may take this long.
_RECONNECT_SECONDS = 5
# How many objects of a list are decoded before other tasks get their turn.
_OBJECTS_PER_TURN = 25


class Informer(Generic[T]):
    """A cache of objects decoded `into` a type, by key: `name`, or `namespace/name`.

    `on_change` is called with the key of each object that is added, deleted, or changed in a field
    of `into` other than the resource version. An exception from `on_change` is logged, and affects
    no other key. An object that can no longer be decoded keeps its last good value. Cached objects
    share their equal parts, so never modify one.

    `synced` is set by the first complete list and stays set, even while the watch fails. Before
    acting on an object's absence, check `stale`, or read from the API server.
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
        # When the watch last failed, and when it was open again: infinity if it is not yet.
        self.last_outage: tuple[float, float] | None = None
        self._client = client
        self._into = into
        self._selection = Selection(kind, into, namespace, labels, fields)
        self._on_change = on_change or (lambda key: None)
        self._objects: dict[str, T] = {}
        self._intern = Interner()
        self._version = ""  # Where the watch resumes. Empty when a list must come first.
        self._last_contact = -math.inf
        self._watching = False
        self._logged_error = ""
        self._refusals = 0

    def get(self, key: str) -> T | None:
        return self._objects.get(key)

    def values(self) -> list[T]:
        return list(self._objects.values())

    @property
    def age(self) -> float:
        """Seconds since the server last completed a list, accepted a watch or sent a watch event.

        It is infinite before the first list. A healthy watch of a quiet kind can reach 300.
        """
        return SYSTEM_CLOCK.monotonic() - self._last_contact

    @property
    def stale(self) -> bool:
        """Whether the cache may be behind: no watch is open, and `age` is over 5 s.

        A dead connection is noticed within 30 s, and a server that hangs within 330 s.
        """
        return not self._watching and self.age > _RECONNECT_SECONDS

    async def run(self) -> None:
        """Runs until cancelled. API errors, a missing CRD included, are logged and retried."""
        while True:
            started = SYSTEM_CLOCK.monotonic()
            try:
                if not self._version:
                    await self._list()
                await self._client.watch(
                    self._selection, self._version, self._handle_event, self._watch_opened
                )
            except KubeError as error:
                self._handle_error(error)
            else:
                self._logged_error, self._refusals = "", 0
                self._note_contact()
            self._watching = False
            # A try each second costs an unreachable server nothing, and a server that is starting
            # refuses for only a few seconds. A server that goes on refusing is asked less often.
            interval = min(max(self._refusals / 10, 1), 10) * random.uniform(0.5, 1)
            jitter = random.uniform(0, 0.2)
            await asyncio.sleep(max(started + interval - SYSTEM_CLOCK.monotonic(), jitter))

    def _note_contact(self) -> None:
        self._last_contact = SYSTEM_CLOCK.monotonic()

    def _watch_opened(self) -> None:
        self._watching = True
        self._note_contact()
        if self.last_outage and self.last_outage[1] == math.inf:
            self.last_outage = self.last_outage[0], self._last_contact

    def _handle_error(self, error: KubeError) -> None:
        if not (self.last_outage and self.last_outage[1] == math.inf):
            self.last_outage = SYSTEM_CLOCK.monotonic(), math.inf
        if not isinstance(error, Unreachable):
            self._refusals += 1
        if not isinstance(error, Unreachable | TooManyRequests):
            self._version = ""
        if not isinstance(error, Gone) and error.message != self._logged_error:
            log.warning("%s Trying again.", error.message)
            self._logged_error = error.message

    async def _list(self) -> None:
        """Replaces the whole cache at once, which reveals the deletions that the watch missed."""
        old, new = self._objects, {}
        pages = self._client.pages(self._selection)
        following = asyncio.ensure_future(anext(pages, None))
        try:
            while page := await following:
                version, items = page
                # The server encodes the next page while this one is decoded.
                following = asyncio.ensure_future(anext(pages, None))
                for number, raw in enumerate(items):
                    if number % _OBJECTS_PER_TURN == 0:
                        await asyncio.sleep(0)
                    key, _ = identify(raw)
                    if (value := self._decode(key, raw)) is not None:
                        new[key] = value
        finally:
            following.cancel()
        self._objects, self._version = new, version
        self._note_contact()
        self.synced.set()
        for key in old | new:
            if _differ(old.get(key), new.get(key)):
                self._notify(key)

    def _handle_event(self, event: str, raw: msgspec.Raw) -> None:
        key, self._version = identify(raw)
        self._logged_error, self._refusals = "", 0
        self._note_contact()
        old = self._objects.get(key)
        if event == "DELETED":
            self._objects.pop(key, None)
        elif event != "BOOKMARK" and (value := self._decode(key, raw)) is not None:
            self._objects[key] = value
        if _differ(old, self._objects.get(key)):
            self._notify(key)

    def _notify(self, key: str) -> None:
        # An exception here would end the process, and the same object would end the next one.
        try:
            self._on_change(key)
        except Exception:
            log.exception("Handling a change of %s %s failed", self._selection.kind.kind, key)

    def _decode(self, key: str, raw: msgspec.Raw) -> T | None:
        value = decode_item(self._selection.kind, raw, self._into)
        return self._objects.get(key) if value is None else self._intern(value)


def _differ(old: Any, new: Any) -> bool:
    if old is not None and isinstance(meta := getattr(new, "metadata", None), Meta):
        new = replace(new, metadata=replace(meta, resource_version=old.metadata.resource_version))
    return bool(old != new)
