"""Watch streams over the store's history."""

import asyncio
import bisect
from collections import Counter

from tests.memory.status import Refusal

_BOOKMARK_SECONDS = 60


class Watches:
    """The open watches. `stalled` counts, by kind or under None for all, the reasons to be mute."""

    def __init__(self):
        self.stalled = Counter()
        self._open = {}
        self._ended = set()

    def wake(self, kind=None):
        for wakeup, watched in self._open.items():
            if kind in (None, watched):
                wakeup.set()

    def end(self, kind=None):
        self._ended |= {each for each, watched in self._open.items() if kind in (None, watched)}
        self.wake(kind)

    async def stream(self, store, kind, matches, since, seconds):
        """Yields the type and the object of each event after the version `since`."""
        loop, wakeup = asyncio.get_running_loop(), asyncio.Event()
        began, ends = store.version, loop.time() + seconds
        bookmark_at = min(loop.time() + _BOOKMARK_SECONDS, ends)
        self._open[wakeup] = kind
        try:
            while wakeup not in self._ended:
                wakeup.clear()
                if self.stalled[kind] or self.stalled[None]:
                    await wakeup.wait()
                    continue
                if since < store.compacted:
                    yield (
                        "ERROR",
                        Refusal(410, "Expired", f"too old resource version: {since}").body,
                    )
                    return
                start = bisect.bisect_right(store.history, since, key=lambda each: each.version)
                changes, since = store.history[start:], store.version
                for change in changes:
                    if change.ref.kind == kind and (event := _event(change, matches)):
                        yield event
                if await _woken(wakeup, bookmark_at) or self.stalled[kind] or self.stalled[None]:
                    continue
                if since > began:
                    yield "BOOKMARK", {"metadata": {"resourceVersion": str(since)}}
                if bookmark_at == ends:
                    return
                bookmark_at = min(loop.time() + _BOOKMARK_SECONDS, ends)
        finally:
            del self._open[wakeup]
            self._ended.discard(wakeup)


async def _woken(wakeup, deadline):
    try:
        async with asyncio.timeout_at(deadline):
            return await wakeup.wait()
    except TimeoutError:
        return wakeup.is_set()


def _event(change, matches):
    """An object that starts or stops matching the selectors is added or deleted."""
    before = change.old is not None and matches(change.old)
    if change.new is not None and matches(change.new):
        return "MODIFIED" if before else "ADDED", change.new
    if before:
        metadata = change.old["metadata"] | {"resourceVersion": str(change.version)}
        return "DELETED", change.old | {"metadata": metadata}
    return None
