"""The add-on's scripts, with real Helm, behind a stand-in `microk8s` that leads to a sandbox."""

import subprocess
from pathlib import Path

from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.sandbox import programs
from gpuyard.sandbox.cluster import NodeSpec
from gpuyard.sandbox.cluster.spec import parse_node
from tests.cluster.helpers import Cluster, eventually, is_ready, pod
from tests.cluster.installing import install, manifest

ADD_ON = Path(__file__).parents[2] / "addons/gpuyard"
MICROK8S = """#!/bin/sh
case $1 in
helm3) shift && KUBECONFIG={kubeconfig} exec {helm} "$@" ;;
config) cat {kubeconfig} ;;
*) exit 9 ;;
esac
"""
AKS_TAINTS = [
    {"key": "sku", "value": "gpu", "effect": "NoSchedule"},
    {"key": "kubernetes.azure.com/scalesetpriority", "value": "spot", "effect": "NoSchedule"},
    {"key": "team", "value": "research", "effect": "NoExecute"},
]


def test_the_add_on_serves_microk8s_nodes_and_later_ones_and_can_be_disabled(
    start_sandbox, tmp_path
):
    with (
        start_sandbox(parse_node("snap=gtx-1080-ti:1@microk8s"), install=False) as sandbox,
        Cluster(sandbox) as cluster,
    ):
        stand_in = tmp_path / "microk8s"
        stand_in.write_text(
            MICROK8S.format(kubeconfig=sandbox.kubeconfig, helm=programs.tool("helm"))
        )
        stand_in.chmod(0o755)
        environment = {"PATH": f"{tmp_path}:{sandbox.environment()['PATH']}", "HOME": str(tmp_path)}

        def script(name, *args, status=0):
            done = subprocess.run([ADD_ON / name, *args], env=environment, capture_output=True)
            assert done.returncode == status, done.stderr

        script("enable", status=2)
        script("enable", "--image", sandbox.images.gpuyard)
        cluster.wait_allocatable("snap", 1)
        for_nvidias_stack = pod("snap", "ls /dev/nvidia0", spec={"runtimeClassName": "nvidia"})
        assert cluster.run(for_nvidias_stack) == "/dev/nvidia0\n"
        kubelet = sandbox.node("snap").root / "var/snap/microk8s/common/var/lib/kubelet"
        assert list(kubelet.glob("device-plugins/gpuyard-*.sock"))

        cluster.create(manifest(kinds.NODE, "spot", spec={"taints": AKS_TAINTS}))
        sandbox.add_node(NodeSpec("spot", "t4:1"))
        cluster.wait_allocatable("spot", 1)

        agent = eventually(lambda: is_ready(found := cluster.agent("snap")) and found)
        script("enable", f"--image={sandbox.images.gpuyard}")
        assert cluster.get(kinds.RUNTIME_CLASS, "nvidia")
        assert cluster.agent("snap")["metadata"] == agent["metadata"]
        assert "installed here by Helm" in install(sandbox).stderr

        script("disable")
        assert not cluster.get(kinds.NAMESPACE, names.NAMESPACE)
        assert not [key for key in cluster.labels("snap") if key.startswith("nvidia.com/")]
        assert not cluster.api("list", kinds.SECRET, dict, labels="owner=helm")
