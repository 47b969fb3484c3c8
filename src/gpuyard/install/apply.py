"""Puts the objects on a cluster. Installing and upgrading are the same thing."""

import asyncio
import re
from collections.abc import Callable
from typing import Any

from gpuyard.api import names
from gpuyard.errors import GpuyardError
from gpuyard.install import manifests, rollout
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import NotFound

# The first release whose tokens name their node, and whose admission policies are stable.
_OLDEST_KUBERNETES = (1, 30)
_ESTABLISH_SECONDS = 30


async def install(
    client: Client,
    options: manifests.InstallOptions,
    *,
    progress: Callable[[str], None] = lambda line: None,
) -> None:
    """Safe to repeat, also after a failure half-way. `rollout.wait` waits for the agents."""
    check_version(await client.version())
    for manifest in manifests.objects(options, nodes=await _agent_count(client)):
        name = manifest["metadata"]["name"]
        await client.apply(manifest)
        if kinds.of(manifest) == kinds.CRD:
            await _established(client, name)
        progress(f"Applied {manifest['kind']} {name}")


def check_version(version: str) -> None:
    found = re.match(r"v?(\d+)\.(\d+)", version)
    if not found or (int(found[1]), int(found[2])) < _OLDEST_KUBERNETES:
        oldest = ".".join(map(str, _OLDEST_KUBERNETES))
        raise GpuyardError(
            f"The cluster runs Kubernetes {version}, and gpuyard needs {oldest} or later.",
            "Nothing was changed. Upgrade the cluster first.",
        )


async def _agent_count(client: Client) -> int:
    try:
        agents = await client.get(
            kinds.DAEMON_SET, names.AGENT, rollout.DaemonSet, namespace=names.NAMESPACE
        )
    except NotFound:
        return 0
    return agents.status.desired_number_scheduled


async def _established(client: Client, name: str) -> None:
    conditions: list[dict[str, str]] = []
    try:
        async with asyncio.timeout(_ESTABLISH_SECONDS):
            while True:
                found = await client.get(kinds.CRD, name, dict[str, Any])
                conditions = found.get("status", {}).get("conditions") or []
                holding = {each["type"] for each in conditions if each["status"] == "True"}
                if "Established" in holding and "Terminating" not in holding:
                    return
                await asyncio.sleep(0.05)
    except TimeoutError:
        cause = "; ".join(each.get("message", "") for each in conditions) or "no reason given"
        raise GpuyardError(
            f"The API server does not serve {name} after {_ESTABLISH_SECONDS} s: {cause}.",
            f"Look at `kubectl describe crd {name}`, then install again.",
        ) from None
