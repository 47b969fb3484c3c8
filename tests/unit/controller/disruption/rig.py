"""Runs the disruption component, with any of the controllers that use it, on the in-memory tier."""

import json
from contextlib import asynccontextmanager

from gpuyard.api import names
from gpuyard.api.disruption import HOLDS_ANNOTATION
from gpuyard.controller.disruption.controller import Disruptions
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from tests.memory import builders
from tests.memory.tasks import running


@asynccontextmanager
async def leader(api_server, clock, *controllers):
    """One term of a controller process, with new caches. Yields its Disruptions."""
    informers = Informers(api_server.client(names.CONTROLLER), builders.IMAGE, clock=clock)
    async with running(informers.run()):
        await informers.synced()
        disruptions = Disruptions(informers)
        others = [make(informers, disruptions).run() for make in controllers]
        async with running(disruptions.run(), *others):
            yield disruptions


def holds(api_server):
    """The reasons stored on each Node that has any."""
    return {
        node["metadata"]["name"]: set(json.loads(stored))
        for node in api_server.objects(kinds.NODE)
        if (stored := node["metadata"].get("annotations", {}).get(HOLDS_ANNOTATION))
    }


def taints(api_server, node):
    return {each["key"] for each in api_server.get(kinds.NODE, node)["spec"].get("taints") or ()}


def evictions(api_server):
    """The pods for which an eviction was requested, whether or not it was allowed."""
    return {call.name for call in api_server.calls("evict")}
