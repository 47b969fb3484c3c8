"""`gpuyard install` on a real control plane. The Nodes have no kubelet: the tests play its part."""

import asyncio
import json
import os
import subprocess
import sys
from dataclasses import replace
from typing import Any

import pytest
from click.testing import CliRunner

from gpuyard.api import names
from gpuyard.cli.main import main
from gpuyard.errors import GpuyardError
from gpuyard.install import apply, rollout
from gpuyard.install.options import InstallOptions
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from tests.cluster import released

HERE = {"namespace": names.NAMESPACE}
OPTIONS = InstallOptions(image="first", tolerate=("spot",))


@pytest.fixture(scope="module")
def sandbox(start_sandbox):
    with start_sandbox(install=False) as sandbox:
        yield sandbox


@pytest.fixture
async def client(sandbox):
    async with Client(sandbox.connection()) as client:
        yield client


def install(sandbox, *args):
    return CliRunner().invoke(main, ["install", "--kubeconfig", str(sandbox.kubeconfig), *args])


def remove_workloads(sandbox):
    sandbox.kubectl("delete", "-n", names.NAMESPACE, "daemonset,deployment", "--all")


def thing(kind, name, **fields):
    metadata = {"name": name, **fields.pop("metadata", {})}
    return {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata, **fields}


async def eventually(attempt):
    async with asyncio.timeout(60):
        while not (result := await attempt()):
            await asyncio.sleep(0.05)
    return result


def test_installs_the_sandboxs_image_and_a_repeat_changes_nothing(sandbox):
    def stored():
        listed = install(sandbox, "--dry-run").stdout
        items = json.loads(sandbox.kubectl("get", "-f-", "-ojson", stdin=listed).stdout)["items"]
        return [each | {"status": None, "metadata": identity(each["metadata"])} for each in items]

    def identity(metadata):
        return metadata["uid"], metadata.get("generation"), metadata["labels"]

    result = install(sandbox)
    assert result.exit_code == 0, result.output
    assert result.stdout.startswith("gpuyard is installed.")
    before = stored()
    assert (
        before[-1]["spec"]["template"]["spec"]["containers"][0]["image"] == sandbox.images.gpuyard
    )
    assert install(sandbox).exit_code == 0
    assert stored() == before


def test_outside_a_sandbox_it_asks_for_an_image(sandbox):
    annotate, key = ("annotate", "namespace", "kube-system"), "gpuyard.io/sandbox-image"
    remove_workloads(sandbox)
    sandbox.kubectl(*annotate, f"{key}-")
    result = install(sandbox)
    sandbox.kubectl(*annotate, f"{key}={sandbox.images.gpuyard}")
    assert result.exit_code == 2
    assert "pass it as --image" in result.stderr


class TestRememberedOptions:
    CHOSEN = (
        "--image=first",
        "--image-pull-secret=one",
        "--injection=mounts",
        "--driver-root=/opt/$(x)",
        "--controller-replicas=2",
        "--tolerate=spot",
        "--no-runtime-class",
    )

    @pytest.fixture(autouse=True)
    def _fresh(self, sandbox):
        remove_workloads(sandbox)
        yield
        remove_workloads(sandbox)

    def run(self, sandbox, *args):
        """The specs of the DaemonSet and the Deployment after that install."""
        result = install(sandbox, "--no-wait", *args)
        assert result.exit_code == 0, result.output
        return self.specs(sandbox)

    def specs(self, sandbox):
        listed = sandbox.kubectl("get", "-n", names.NAMESPACE, "daemonset,deployment", "-ojson")
        return [each["spec"] for each in json.loads(listed.stdout)["items"]]

    def test_an_option_lasts_until_it_is_given_again_or_reset(self, sandbox):
        plain = self.run(sandbox, "--image=first")
        chosen = self.run(sandbox, *self.CHOSEN)
        assert self.run(sandbox) == chosen != plain
        assert not sandbox.kubectl("get", "runtimeclass", "-oname").stdout
        agent, controller = self.run(sandbox, "--controller-replicas=3")
        assert (agent, controller) == (chosen[0], chosen[1] | {"replicas": 3})
        assert self.run(sandbox, "--reset=controller-replicas")[1] == chosen[1] | {"replicas": 1}
        assert self.run(sandbox, "--reset=all") == plain

    def test_the_options_of_an_installation_with_no_record_are_read_from_its_objects(self, sandbox):
        chosen = self.run(sandbox, *self.CHOSEN)
        annotate = "annotate", "-n", names.NAMESPACE, "daemonset", names.AGENT
        sandbox.kubectl(*annotate, "gpuyard.io/install-")
        assert self.run(sandbox, "--image=first") == chosen
        assert not sandbox.kubectl("get", "runtimeclass", "-oname").stdout

        sandbox.kubectl(*annotate, "--overwrite", "gpuyard.io/install={")
        result = install(sandbox)
        assert result.exit_code == 1
        assert "gpuyard.io/install-" in result.stderr

    def test_the_last_releases_options_are_kept_and_its_pods_can_be_brought_back(
        self, sandbox, tmp_path
    ):
        chosen = self.run(sandbox, *self.CHOSEN, "--image=second")
        remove_workloads(sandbox)
        environment = os.environ | {"PYTHONPATH": str(released.unpack(tmp_path) / "src")}
        command = [sys.executable, "-c", "from gpuyard.cli.main import main; main()", "install"]
        command += ["--kubeconfig", sandbox.kubeconfig, "--no-wait", *self.CHOSEN]
        subprocess.run(command, env=environment, check=True)
        old = self.specs(sandbox)
        assert old[0]["updateStrategy"]["rollingUpdate"]["maxUnavailable"] == 2

        assert self.run(sandbox, "--image=second") == chosen
        assert self.run(sandbox, "--rollback") == old

    def test_a_rollback_undoes_the_last_change_however_often_that_was_repeated(self, sandbox):
        first = self.run(sandbox, *self.CHOSEN)
        assert install(sandbox, "--rollback").exit_code == 1
        second = self.run(sandbox, "--image=second", "--reset=all")
        assert self.run(sandbox) == second
        assert self.run(sandbox, "--rollback") == first
        assert self.run(sandbox) == first
        assert self.run(sandbox, "--rollback") == second


# The garbage collector may get to a pod first.
REMOVE_PODS = "delete", "-n", names.NAMESPACE, "pods", "--force", "--ignore-not-found"


class TestRollout:
    @pytest.fixture(autouse=True)
    async def _nodes(self, sandbox, client):
        room = {"cpu": "8", "memory": "8Gi", "pods": "10"}
        linux = {"kubernetes.io/os": "linux"}
        for name, labels in {
            "broken": linux,
            "good-1": linux,
            "good-2": linux,
            "no-gpu": linux | {names.NO_GPU_LABEL: "boot"},
            "windows": {"kubernetes.io/os": "windows"},
        }.items():
            fields = {
                "metadata": {"labels": labels},
                "spec": {"taints": [{"key": "spot", "effect": "NoExecute"}]},
                "status": {"capacity": room},
            }
            await client.create(thing(kinds.NODE, name, **fields))
        await apply.install(client, OPTIONS)
        yield
        sandbox.kubectl("delete", "-n", names.NAMESPACE, "daemonset,deployment,gpunodes", "--all")
        sandbox.kubectl("delete", "nodes", "broken", "good-1", "good-2", "no-gpu", "windows")
        sandbox.kubectl(*REMOVE_PODS, "--all")

    async def play_kubelets(self, sandbox, client, image, unready):
        """Runs pods until all are of `image`. Each node's agent keeps its given state."""

        async def step():
            seen = {}
            for pod in await client.list(kinds.POD, dict[str, Any], **HERE):
                name, node = pod["metadata"]["name"], pod["spec"].get("nodeName")
                if node and name.startswith(names.CONTROLLER):
                    node = "controller"
                if "deletionTimestamp" in pod["metadata"]:
                    sandbox.kubectl(*REMOVE_PODS, name)
                elif node and pod["status"]["phase"] == "Pending":
                    status = pod_status(node not in unready, unready.get(node, {"running": {}}))
                    await client.patch(kinds.POD, name, status, subresource="status", **HERE)
                elif node:
                    seen[node] = pod["spec"]["containers"][0]["image"]
            return seen == dict.fromkeys(["broken", "good-1", "good-2", "controller"], image)

        await eventually(step)

    async def test_waits_until_every_gpu_node_is_ready(self, sandbox, client):
        lines = []
        waiting = asyncio.create_task(rollout.wait(client, 120, progress=lines.append))
        await self.play_kubelets(sandbox, client, "first", {})
        assert await waiting == (3, [])
        assert lines[-1] == "3 of 3 agents up to date, 3 ready"

    async def test_one_unready_node_does_not_block_an_upgrade(self, sandbox, client):
        unready = {"broken": {"running": {}}}
        await self.play_kubelets(sandbox, client, "first", unready)
        await apply.install(client, replace(OPTIONS, image="second"))
        await self.play_kubelets(sandbox, client, "second", unready)
        assert [line.split(":")[0] for line in await rollout.blockers(client)] == ["broken"]

    async def test_a_timeout_says_which_nodes_are_not_ready_and_why(self, sandbox, client):
        pulling = {"waiting": {"reason": "ErrImagePull", "message": "no such image"}}
        await self.play_kubelets(
            sandbox, client, "first", {"broken": {"running": {}}, "good-1": pulling}
        )
        cause = {
            "type": "Ready",
            "status": "False",
            "reason": "NoDriver",
            "message": "Install one.",
        }
        driver = {"version": "580.1", "cudaVersion": "13.0", "root": "/"}
        status = {"conditions": [cause], "summary": "8xH200", "driver": driver}
        for name in ("broken", "good-1"):
            await client.apply(thing(kinds.GPU_NODE, name))
            await client.apply(thing(kinds.GPU_NODE, name, status=status), subresource="status")

        with pytest.raises(GpuyardError) as caught:
            await rollout.wait(client, 0.1)
        assert caught.value.message.splitlines()[1:] == [
            "  broken: NoDriver: Install one.",
            "  good-1: ErrImagePull: no such image",
        ]
        head, row = map(str.split, sandbox.kubectl("get", "gpunode/broken").stdout.splitlines())
        assert head == ["NAME", "READY", "GPUS", "DRIVER", "POLICY", "REASON", "AGE"]
        assert row[:-1] == ["broken", "False", "8xH200", "580.1", "NoDriver"]

    async def test_says_what_it_waits_for_while_it_waits(self, sandbox, client, monkeypatch):
        monkeypatch.setattr(rollout, "_EXPLAIN_SECONDS", 0)
        crashing = {"waiting": {"reason": "CrashLoopBackOff"}}
        await self.play_kubelets(sandbox, client, "first", {"controller": crashing})
        lines = []
        with pytest.raises(GpuyardError, match="the controller is not ready"):
            await rollout.wait(client, 1, progress=lines.append)
        assert lines.count("  the controller: CrashLoopBackOff") == 1

    async def test_names_a_node_that_has_no_room(self, client):
        full = {"labels": {"kubernetes.io/os": "linux"}}
        await client.create(thing(kinds.NODE, "full", metadata=full))

        async def named():
            lines = await rollout.blockers(client)
            return [each for each in lines if each.startswith("full: Unschedulable")]

        (line,) = await eventually(named)
        await client.delete(kinds.NODE, "full")
        assert "Too many pods" in line


def pod_status(ready, state):
    container = {"name": "agent", "image": "", "imageID": "", "ready": ready, "state": state}
    # Long enough ago for the DaemonSet's minReadySeconds.
    conditions = [
        {"type": "Ready", "status": str(ready), "lastTransitionTime": "2020-01-01T00:00:00Z"}
    ]
    return {
        "status": {"phase": "Running", "conditions": conditions, "containerStatuses": [container]}
    }
