"""What tests of node pools share: sandbox pools, and a mock cloud's machines and controller."""

import asyncio
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import msgspec

from gpuyard.api import names
from gpuyard.api.pool import PoolSpec
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.model.pods import Taint
from gpuyard.sandbox.cluster import NodeSpec
from tests.clouds.pool import CloudPool
from tests.cluster.helpers import eventually


def sandbox_pool(cluster, name, gpus, **spec):
    """Makes a pool's groups and its GpuPool. `spec` has PoolSpec's fields, and max defaults to 3.

    Its group is named as the pool or, with `zones`, each is POOL-ZONE.
    """
    spec = PoolSpec(provider="sandbox", instance_type=gpus, **{"max": 3, **spec})

    async def create(provider):
        plan = await provider.plan_create()
        for step in plan.steps:
            await step.run()
        return msgspec.to_builtins(plan.spec)

    head = {"apiVersion": names.API_VERSION, "kind": "GpuPool", "metadata": {"name": name}}
    return cluster.api("apply", {**head, "spec": _call(cluster, name, spec, create)})


def ask_provider(cluster, name, call):
    """The result of `call(provider)`, as in `lambda pool: pool.groups()`, for a GpuPool."""
    spec = msgspec.convert(cluster.get(kinds.GPU_POOL, name)["spec"], PoolSpec)
    return _call(cluster, name, spec, call)


def delete_pool(cluster, name):
    """Returns when the GpuPool, its groups and its nodes are gone."""

    async def delete(provider):
        for step in await provider.plan_delete():
            await step.run()

    ask_provider(cluster, name, delete)
    cluster.api("delete", kinds.GPU_POOL, name)


def pool_fault(cluster, target, fault, seconds=0):
    """The next scale-ups of a sandbox pool, of one group, or with None of any, meet this fault.

    One of stock-out, quota, slow-boot (by `seconds`), never-join, no-driver, driver-mismatch
    and clear.
    """
    cluster.sandbox.cloud.fault(target, fault, seconds)


def _call(cluster, name, spec, call):
    async def run():
        async with Client(cluster.sandbox.connection()) as client:
            return await call(CloudPool(name, spec, client))

    return asyncio.run(run())


class Machines:
    """A mock cloud's machines, as sandbox nodes. No call blocks, and any thread may make it.

    Leaving the context ends those that remain, and raises the first failure of a boot or an end.
    """

    def __init__(self, sandbox):
        self._sandbox = sandbox
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(16)
        self._jobs = []
        self._latest = {}
        self._booted = set()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for name in list(self._booted):
            self.end(name)
        self._threads.shutdown()
        for job in self._jobs:
            job.result()

    def boot(self, node_name, gpus, provider_id="", labels=None, taints=(), **more):
        """`taints` are Taints, or dicts as in a Node. `more` goes to NodeSpec, such as `driver`."""
        taints = msgspec.convert(msgspec.to_builtins(list(taints)), list[Taint])
        spec = NodeSpec(
            node_name,
            gpus,
            labels=dict(labels or {}),
            taints=taints,
            provider_id=provider_id,
            **more,
        )
        with self._lock:
            if node_name not in self._booted:
                self._booted.add(node_name)
                self._queue(node_name, self._sandbox.add_node, spec)

    def end(self, node_name):
        """Stops the node and deletes its Node, as a cloud controller does. Safe to repeat."""
        with self._lock:
            if node_name in self._booted:
                self._booted.remove(node_name)
                self._queue(node_name, self._sandbox.remove_node, node_name)

    def _queue(self, name, action, argument):
        earlier = self._latest.get(name)

        def job():
            if earlier:
                earlier.exception()
            action(argument)

        self._latest[name] = self._threads.submit(job)
        self._jobs.append(self._latest[name])


class _Controller:
    def __init__(self, kubeconfig, env):
        self._argv = [sys.executable, "-m", "gpuyard.controller", "--kubeconfig", kubeconfig]
        self._env = env
        self._log = kubeconfig.with_name("log")
        self._process = None

    def start(self):
        """Under one name each time, like a restarted container, which gets its Lease back."""
        assert self._process is None, "the controller runs already"
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(self._argv, env=self._env, stdout=log, stderr=log)

    def kill(self):
        self._end(subprocess.Popen.kill)

    def stop(self):
        self._end(subprocess.Popen.terminate)

    def log(self):
        return self._log.read_text(errors="replace")

    def _end(self, signal):
        if self._process:
            signal(self._process)
            self._process.wait(60)
            self._process = None


@contextmanager
def outside_controller(sandbox, env):
    """Runs the real controller as a child process with its own RBAC, in place of its pod.

    It has `kill()`, `start()` and `log()`. The log is printed at the end, for a failed test.
    """

    def kubectl(*arguments):
        return sandbox.kubectl("-n", names.NAMESPACE, *arguments).stdout.strip()

    deployment = f"deployment/{names.CONTROLLER}"
    replicas = kubectl("get", deployment, "-o", "jsonpath={.spec.replicas}")
    kubectl("scale", deployment, "--replicas=0")
    its_pods = f"app.kubernetes.io/name={names.CONTROLLER}"
    eventually(lambda: not kubectl("get", "pods", "-l", its_pods, "-o", "name"), every=0.5)
    config = json.loads(sandbox.kubeconfig.read_text())
    token = kubectl("create", "token", names.CONTROLLER, "--duration=2h")
    config["users"][0]["user"] = {"token": token}
    own = {"POD_NAME": f"outside-{secrets.token_hex(4)}", "GPUYARD_IMAGE": sandbox.images.gpuyard}
    with tempfile.TemporaryDirectory() as directory:
        kubeconfig = Path(directory, "kubeconfig")
        kubeconfig.write_text(json.dumps(config))
        controller = _Controller(kubeconfig, {**os.environ, **own, **env})
        controller.start()
        try:
            yield controller
        finally:
            controller.stop()
            print(controller.log())
            # The pod that comes back must find no pool: it has no loopback endpoint.
            kubectl("delete", "gpupools", "--all")
            kubectl("scale", deployment, f"--replicas={replicas}")
