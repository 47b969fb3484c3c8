"""The controller and `gpuyard status` on large clusters with no kubelets (needs root), and the
caches and the planner alone on a larger one."""

import argparse
import asyncio
import itertools
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from benchmarks import fleet
from benchmarks.agent import TICKS, cluster_of, stat
from benchmarks.report import Figure, median, show
from gpuyard.api import names
from gpuyard.controller.state.cluster import ClusterState
from gpuyard.controller.state.informers import Informers as Caches
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.objects import GpuPolicy
from gpuyard.planner.scheduling import plan
from tests.cluster.helpers import eventually

# Long enough for several planning passes, and for the Events of the pods that wait.
_WORKING_SECONDS = 15


def peak_mib(pid="self"):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def pods(nodes):
    return (fleet.pod(n, k) for n in nodes for k in range(fleet.PODS_PER_NODE))


class Listings:
    """In place of a Client. Objects are made a page at a time, so that only the caches add up."""

    def __init__(self, nodes):
        self._objects = {
            kinds.NODE: map(fleet.node, nodes),
            kinds.GPU_NODE: map(fleet.gpu_node, nodes),
            kinds.GPU_POLICY: iter(fleet.policies()),
            kinds.POD: pods(nodes),
        }

    async def pages(self, selection):
        objects = self._objects.get(selection.kind, iter(()))
        while page := [self._stored(each) for each in itertools.islice(objects, 250)]:
            yield "1", page
        yield "1", ()

    async def list(self, *arguments):
        return []

    async def watch(self, *arguments):
        await asyncio.Future()

    def _stored(self, made):
        uid = uuid.uuid4()
        made["metadata"] |= {"uid": uid, "resourceVersion": str(uid.time_low), "generation": 1}
        return msgspec.Raw(msgspec.json.encode(made))


async def _cache_and_plan(size):
    caches = Caches(Listings(range(size)), "unused")
    running = asyncio.create_task(caches.run())
    await caches.synced()
    state = ClusterState(caches)
    requests = asyncio.create_task(state.bookings.run())
    snapshot = await state.snapshot()
    requests.cancel()
    hosts, cached = snapshot.node_infos(), caches.pods.values()
    waiting = [pod.info for pod in snapshot.pending.values()]
    result = plan(waiting, hosts, snapshot.now)
    running.cancel()
    detail = (
        f"{len(cached)} pods; {len(result.expected)} of the {len(waiting)} that wait are placed"
    )
    return Figure(f"Caches and planner, {len(hosts)} nodes, peak", peak_mib(), "MiB", 300, detail)


def _alone(size):
    return asyncio.run(_cache_and_plan(size))


def alone(size):
    """In a new process, whose peak is that of nothing else."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_alone, size).result()


@contextmanager
def bare_api_server():
    """With gpuyard's kinds and policies, and none of its pods."""
    with cluster_of() as cluster:
        for kind, name in (kinds.DAEMON_SET, names.AGENT), (kinds.DEPLOYMENT, names.CONTROLLER):
            cluster.api("delete", kind, name, namespace=names.NAMESPACE)
        for name in fleet.NAMESPACES:
            cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
        for policy in fleet.policies():
            cluster.create(policy)
        eventually(
            lambda: (
                all(cluster.get(kinds.SERVICE_ACCOUNT, "default", it) for it in fleet.NAMESPACES)
                and not cluster.api("list", kinds.POD, dict)
            )
        )
        freeze_controllers(cluster.sandbox)
        yield cluster


def freeze_controllers(sandbox):
    """Kubernetes' own would find that no node has a kubelet, and rewrite every object."""
    sign = f"--kubeconfig={sandbox.kubeconfig.parent}/pki/kube-".encode()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if sign in (process / "cmdline").read_bytes():
                os.kill(int(process.name), signal.SIGSTOP)


async def populate(sandbox, nodes):
    async def work():
        for each in objects:
            kind, meta = kinds.of(each), each["metadata"]
            await client.create(each)
            # Only a Node can be made with a status, and a new one gets the taint not-ready.
            patch, part = {"status": each["status"]}, "status"
            if kind == kinds.NODE:
                patch, part = {"spec": {"taints": None}}, None
            place = meta.get("namespace")
            await client.patch(kind, meta["name"], patch, namespace=place, subresource=part)

    objects = itertools.chain(map(fleet.node, nodes), map(fleet.gpu_node, nodes), pods(nodes))
    async with Client(sandbox.connection(), "kubelet", deadline=120) as client:
        await asyncio.gather(*(work() for _ in range(8)))


def controller(cluster, size):
    """Its start counts. It is synced when the policies' status has counted every node."""

    def counted():
        assert process.poll() is None
        policies = cluster.api("list", kinds.GPU_POLICY, GpuPolicy)
        return sum(each.status.nodes for each in policies) == size

    argv = sys.executable, "-m", "gpuyard.controller", "--kubeconfig", cluster.sandbox.kubeconfig
    env = os.environ | {"POD_NAME": "benchmark", "GPUYARD_IMAGE": "unused"}
    began = time.monotonic()
    with subprocess.Popen(argv, env=env, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(counted, 300)
            synced, cpu = time.monotonic() - began, sum(map(int, stat(process.pid)[14:16])) / TICKS
            time.sleep(_WORKING_SECONDS)
            return synced, cpu, peak_mib(process.pid)
        finally:
            process.terminate()


def status(cluster, size, runs=3):
    argv = Path(sys.executable).with_name("gpuyard"), "status"
    times, before = [], os.times()
    for _ in range(runs):
        began = time.monotonic()
        said = subprocess.check_output(argv, env=cluster.sandbox.environment(), text=True)
        times.append(time.monotonic() - began)
        assert f"Nodes: {size}. GPUs: {8 * size}, {8 * size} ok" in said, said[-200:]
    cpu = (sum(os.times()[2:4]) - sum(before[2:4])) / runs
    figure = median(f"gpuyard status, {size} nodes", times, "s", 3)
    return figure._replace(detail=f"{figure.detail}; {cpu:.1f} s of its CPU")


def on_api_server(sizes):
    with bare_api_server() as cluster:
        for before, size in itertools.pairwise([0, *sizes]):
            asyncio.run(populate(cluster.sandbox, range(before, size)))
            synced, cpu, peak = controller(cluster, size)
            at = f"{size} nodes, {size * fleet.PODS_PER_NODE} pods"
            yield Figure(f"Controller synced, {at}", synced, "s", 5, f"{cpu:.1f} s of its CPU")
            yield Figure(f"Controller's peak, {at}", peak, "MiB", 120)
            yield status(cluster, size)


def measure(sizes=(100, 1000), offline=5000):
    if offline:
        yield alone(offline)
    if sizes:
        yield from on_api_server(sizes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="*", default=(100, 1000), help="nodes, rising")
    parser.add_argument("--offline", type=int, default=5000, help="nodes with no API server, or 0")
    show(measure(**vars(parser.parse_args())))
