"""How soon the Node shows a new layout, and a fault. Needs root."""

import asyncio
import time

from benchmarks.agent import boot_clock, cluster_of, until_allocatable
from benchmarks.report import median, show
from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import GPU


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


def measure():
    with cluster_of(NodeSpec("gpu", "a100-40gb:1")) as cluster:
        layouts = [("1g.5gb", 7), ("3g.20gb", 2), ("2g.10gb", 3)] * 3
        times = [label_to_allocatable(cluster, *each) for each in layouts]
        yield median("Layout label to allocatable", times, "s", 1.5)
    for name, fault in (("an Xid", ("xid", 79)), ("a polled signal", ("narrow-link",))):
        with cluster_of(NodeSpec("gpu", "h100-80gb:8")) as cluster:
            times = [fault_to_withdrawal(cluster, gpu, *fault) for gpu in range(7)]
            yield median(f"Fault to withdrawal, {name}", times, "s", 1)


if __name__ == "__main__":
    show(measure())
