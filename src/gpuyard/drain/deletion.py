"""Keeps pods off the nodes of a pool that `gpuyard pool delete` is about to delete.

These nodes never return to service and the user has asked for all of them, so no budget applies.
"""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from gpuyard.api import names
from gpuyard.drain.scheduler_barrier import SchedulerBarrier
from gpuyard.kube import kinds
from gpuyard.kube.client import Client, retry_on_conflict
from gpuyard.kube.errors import Forbidden, NotFound
from gpuyard.kube.objects import Node
from gpuyard.kube.taints import taint_patch
from gpuyard.runtime.clock import SYSTEM_CLOCK
from gpuyard.runtime.polling import poll_until

# After an outage of the API server, the scheduler's watch of nodes can be a minute behind.
SCHEDULER_TIMEOUT_SECONDS = 120
# Differs from the controller's, so that a running controller leaves these probe pods alone.
_PROBE_PURPOSE = "pool-delete"


async def set_deleting(client: Client, nodes: Iterable[str], *, deleting: bool) -> None:
    """Gives each node the leaving taint that the controller never lifts, or takes it off."""

    async def attempt(name: str) -> None:
        node = await client.get(kinds.NODE, name, Node)
        value = names.LEAVING_TAINT_DELETING if deleting else None
        await client.patch(kinds.NODE, name, taint_patch(node, names.LEAVING_TAINT, value))

    for name in nodes:
        with suppress(NotFound):
            await retry_on_conflict(partial(attempt, name))


async def wait_for_scheduler(client: Client, nodes: Sequence[Node]) -> list[str]:
    """Waits until the scheduler can bind no more pods to these tainted nodes.

    Returns the names of the nodes for which that was not confirmed in time.
    """
    image, pull_secrets = await _controller_image(client)
    barriers = {
        node.metadata.name: SchedulerBarrier(
            client,
            SYSTEM_CLOCK,
            taint=names.LEAVING_TAINT,
            purpose=_PROBE_PURPOSE,
            image=image,
            pull_secrets=pull_secrets,
        )
        for node in nodes
    }
    seconds_left: dict[str, float | None] = {}

    async def all_seen() -> bool:
        for node in nodes:
            seconds_left[node.metadata.name] = await barriers[node.metadata.name].seconds_left(node)
        return None not in seconds_left.values()

    try:
        await poll_until(all_seen, timeout=SCHEDULER_TIMEOUT_SECONDS)
    finally:
        for name, barrier in barriers.items():
            await barrier.remove_probe(name)
    await asyncio.sleep(max(filter(None, seconds_left.values()), default=0))
    return [name for name, left in seconds_left.items() if left is None]


async def _controller_image(client: Client) -> tuple[str, list[str]]:
    """An image that the cluster's admission rules accept, with its pull secrets."""
    with suppress(Forbidden, NotFound):
        deployment = await client.get(
            kinds.DEPLOYMENT, names.CONTROLLER, dict[str, Any], namespace=names.NAMESPACE
        )
        pod = deployment["spec"]["template"]["spec"]
        secrets = [each["name"] for each in pod.get("imagePullSecrets", ())]
        return pod["containers"][0]["image"], secrets
    return "gpuyard", []  # The probe is not meant to run, so its image need not exist.
