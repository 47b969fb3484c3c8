"""A sandbox pool from zero: how soon the scaler orders a node, and the pod runs. Needs root."""

import argparse
import asyncio
import time

from benchmarks.agent import cluster_of
from benchmarks.report import median, show
from gpuyard.api.providers import sandbox as cloud
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.informer import Informer
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import eventually, pod
from tests.cluster.pools import ask_provider, sandbox_pool


async def from_zero(sandbox):
    """Creates a pod. Returns when watches first showed each stage, in seconds from then."""
    seen, running = {}, asyncio.Event()

    def look(_key):
        now = time.monotonic()
        if any(cloud.group_of(each).size for each in groups.values()):
            seen.setdefault("ordered", now)
        for status in (each["status"] for each in pods.values()):
            if any(it.get("reason") == "Unschedulable" for it in status.get("conditions", ())):
                seen.setdefault("unschedulable", now)
            if status["phase"] == "Running":
                seen.setdefault("running", now)
                running.set()

    async with Client(sandbox.connection()) as client, asyncio.TaskGroup() as tasks:
        pods = Informer(client, kinds.POD, dict, namespace="default", on_change=look)
        groups = Informer(client, kinds.CONFIG_MAP, dict, labels=cloud.GROUP_MARK, on_change=look)
        watches = [tasks.create_task(each.run()) for each in (pods, groups)]
        async with asyncio.timeout(180):
            await pods.synced.wait()
            await groups.synced.wait()
            created = time.monotonic()
            await client.create(pod(None))
            await running.wait()
        for watch in watches:
            watch.cancel()
    return {stage: moment - created for stage, moment in seen.items()}


def measure(runs=5):
    with cluster_of(NodeSpec("system", "none")) as cluster:

        def is_empty():
            (group,) = ask_provider(cluster, "bench", lambda pool: pool.groups())
            status = cluster.get(kinds.GPU_POOL, "bench").get("status", {})
            return status.get("offer") and not (status.get("size") or group.machines)

        sandbox_pool(cluster, "bench", "l4:1", idle_timeout="1s")
        results = []
        for _ in range(runs):
            eventually(is_empty, seconds=180, every=0.5)
            results.append(asyncio.run(from_zero(cluster.sandbox)))
            cluster.clear()
    orders = [each["ordered"] - each["unschedulable"] for each in results]
    yield median("Pod unschedulable to the provider's call", orders, "s", 2)
    yield median("Pod to Running from zero, with the boot", [it["running"] for it in results], "s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    show(measure(**vars(parser.parse_args())))
