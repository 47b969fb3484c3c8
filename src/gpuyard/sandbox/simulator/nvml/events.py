"""Fake NVML event sets.

A set has, for each card, the wanted event types and the last event seen.
"""

from __future__ import annotations

import ctypes
import os
import select
import time
from functools import cache

from ..cvalues import fill
from . import status
from .calls import GPU, Call, Target, export, handle, require
from .device import NO_INSTANCE

_POLL_SECONDS = 0.1
_IN_MOVED_TO = 0x80


def _event_set(call: Call, number: int) -> dict[int, tuple[int, int]]:
    require(number in call.session.event_sets, status.INVALID_ARGUMENT)
    return call.session.event_sets[number]


@export("nvmlEventSetCreate")
def create(call: Call) -> int:
    number = max(call.session.event_sets, default=0) + 8
    call.session.event_sets[number] = {}
    return number


@export("nvmlEventSetFree", "n")
def free(call: Call, number: int) -> None:
    _event_set(call, number)
    del call.session.event_sets[number]


@export("nvmlDeviceRegisterEvents", "gnn")
def register(call: Call, device: Target, types: int, number: int) -> None:
    supported = device.model["answers"]["nvmlDeviceGetSupportedEventTypes"]
    require(not types & ~supported, status.NOT_SUPPORTED)
    watched, events = _event_set(call, number), call.state["events"]
    earlier, seen = watched.get(device.gpu, (0, events[-1]["serial"] if events else 0))
    watched[device.gpu] = earlier | types, seen


@export("nvmlEventSetWait_v2", "npn")
def wait(call: Call, number: int, data: object, milliseconds: int) -> None:
    changes = _changes(call.session.store.directory)
    deadline = time.monotonic() + milliseconds / 1000
    while True:
        watched = _event_set(call, number)
        for event in call.session.store.read()["events"]:
            types, seen = watched.get(event["gpu"], (0, 0))
            if event["type"] & types and event["serial"] > seen:
                watched[event["gpu"]] = types, event["serial"]
                found = {"eventType": event["type"], "eventData": event["data"]}
                instance, compute = event["instances"] or (NO_INSTANCE, NO_INSTANCE)
                place = {"gpuInstanceId": instance, "computeInstanceId": compute}
                fill(data, {"device": handle(GPU, event["gpu"])} | found | place)
                return
        left = deadline - time.monotonic()
        require(left > 0, status.TIMEOUT)
        if changes is None:
            time.sleep(min(left, _POLL_SECONDS))
        elif select.select([changes], [], [], left)[0]:
            os.read(changes, 65536)


@cache
def _changes(directory: str) -> int | None:
    """Readable when the state is replaced, so that waiting costs as little as on a real card.

    None if the user has no inotify instance left.
    """
    libc = ctypes.CDLL(None)
    descriptor: int = libc.inotify_init1(os.O_CLOEXEC)
    watching = libc.inotify_add_watch(descriptor, os.fsencode(directory), _IN_MOVED_TO) >= 0
    return descriptor if watching else None
