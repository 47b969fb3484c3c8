"""How soon the Node shows a new layout or a fault, and a repair ends. Needs root."""

import asyncio
import time

from benchmarks.agent import boot_clock, cluster_of, until_allocatable
from benchmarks.report import median, show
from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.deployments import deploy, ready_pods
from tests.cluster.helpers import GPU

RESET_SECONDS = 1


async def seconds_from(cause, sandbox, resource, count):
    shown = asyncio.create_task(until_allocatable(sandbox, (resource, count)))
    await asyncio.sleep(0.5)  # Its watch is open by then, and the last change is over.
    async with Client(sandbox.connection()) as client:
        await client.version()
        began = boot_clock()
        await cause(client)
    return await shown - began


def label_to_allocatable(cluster, profile, count):
    patch = {"metadata": {"labels": {names.LAYOUT_LABEL: f"all-{profile}"}}}

    async def label(client):
        await client.patch(kinds.NODE, "gpu", patch)

    seconds = asyncio.run(seconds_from(label, cluster.sandbox, f"nvidia.com/mig-{profile}", count))
    cluster.set_layout("gpu", f"all-{profile}")
    return seconds


def fault_to_withdrawal(cluster, gpu, kind, code=None):
    machine = cluster.sandbox.node("gpu").machine

    async def inject(_):
        machine.fault(gpu, kind, code)

    time.sleep(gpu * 1.4)  # So that faults fall all over the polling period.
    return asyncio.run(seconds_from(inject, cluster.sandbox, GPU, 7 - gpu))


def fault_to_new_pod(cluster, node):
    """From an Xid 48 under a Deployment until its new pod is ready, less the card's reset time."""
    machine = cluster.sandbox.node(node).machine
    machine.set_reset(0, seconds=RESET_SECONDS)
    old = ready_pods(cluster, node)
    time.sleep(2)  # The last repair is over by then.
    began = boot_clock()
    machine.fault(0, "xid", 48)
    while not ready_pods(cluster, node) - old:
        if boot_clock() > began + 120:
            raise TimeoutError(f"The GPU of {node} was not repaired.")
        time.sleep(0.1)
    return boot_clock() - began - RESET_SECONDS


def repairs():
    # A GPU's third fault in a day would keep it out of service, so each has two.
    nodes = "a", "b", "c"
    with cluster_of(*(NodeSpec(name, "h100-80gb:1") for name in nodes)) as cluster:
        for node in nodes:
            deploy(cluster, node, 1)
        times = [fault_to_new_pod(cluster, node) for node in nodes * 2]
        return median("Xid 48 to a new pod on the repaired GPU", times, "s", 15)


def measure():
    with cluster_of(NodeSpec("gpu", "a100-40gb:1")) as cluster:
        layouts = [("1g.5gb", 7), ("3g.20gb", 2), ("2g.10gb", 3)] * 3
        times = [label_to_allocatable(cluster, *each) for each in layouts]
        yield median("Layout label to allocatable", times, "s", 1.5)
    for name, fault in (("an Xid", ("xid", 79)), ("a polled signal", ("narrow-link",))):
        with cluster_of(NodeSpec("gpu", "h100-80gb:8")) as cluster:
            cluster.set_policy(repair={"upTo": "none"})
            times = [fault_to_withdrawal(cluster, gpu, *fault) for gpu in range(7)]
            yield median(f"Fault to withdrawal, {name}", times, "s", 1)
    yield repairs()


if __name__ == "__main__":
    show(measure())
