"""The scaler in its real pod, buying and returning real sandbox nodes."""

import os
import signal
from contextlib import suppress

import pytest

from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.sandbox.cluster import NodeSpec
from tests.chaos.outages import ControlPlane
from tests.cluster.helpers import GPU, Cluster, eventually, pod
from tests.cluster.pools import ask_provider, delete_pool, pool_fault, sandbox_pool
from tests.commands import as_json, findings, gpuyard

SMALL, HALF, SHARED = "nvidia.com/mig-1g.10gb", "nvidia.com/mig-3g.40gb", "nvidia.com/gpu.shared"


@pytest.fixture(scope="module")
def running(start_sandbox):
    with start_sandbox(NodeSpec("system", "none")) as sandbox, Cluster(sandbox) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.clear()
    pool_fault(running, None, "clear")
    for each in running.api("list", kinds.GPU_POOL, dict):
        delete_pool(running, each["metadata"]["name"])


def create(cluster, selector, resource=GPU, **spec):
    selector = {names.POOL_LABEL: selector} if isinstance(selector, str) else selector
    return cluster.create(pod("", resource=resource, spec={"nodeSelector": selector, **spec}))


def edit(cluster, pool, **spec):
    cluster.api("patch", kinds.GPU_POOL, pool, {"spec": spec})


def wait_status(cluster, pool, **wanted):
    def reached():
        status = cluster.get(kinds.GPU_POOL, pool).get("status", {})
        status |= {each["type"]: each["reason"] for each in status.get("conditions", [])}
        assert {key: status.get(key) for key in wanted} == wanted, status
        return status

    return eventually(reached, 120)


def said(cluster, name, reason, count=1):
    def messages():
        found = [each["message"] for each in cluster.events(name, reason)]
        return len(found) >= count and " ".join(found)

    return eventually(messages, 120, every=0.25)


def listed(cluster):
    return " ".join(gpuyard("pool", "list", sandbox=cluster.sandbox).stdout.split())


def sizes(cluster, pool):
    """As the cloud has them."""
    return [group.size for group in ask_provider(cluster, pool, lambda it: it.groups())]


def nodes_of(cluster, pool):
    found = cluster.api("list", kinds.NODE, dict, labels=f"{names.POOL_LABEL}={pool}")
    return [each["metadata"]["name"] for each in found]


def taints(cluster, node):
    return {each["key"]: each.get("value") for each in cluster.node(node)["spec"].get("taints", [])}


def runs_on(cluster, name):
    cluster.wait_phase(name, "Running", seconds=180)
    return cluster.pod(name)["spec"]["nodeName"]


def test_slices_replicas_and_on_demand_each_buy_exactly_the_nodes_needed(cluster):
    sharing = [{"resource": GPU, "replicas": 3, "rename": SHARED}]
    cluster.set_policy("shared", nodeSelector={names.POOL_LABEL: "shared"}, sharing=sharing)
    sandbox_pool(cluster, "shared", "l4:1", max=8)
    sandbox_pool(cluster, "cut", "h100-80gb:1", max=8, labels={names.LAYOUT_LABEL: "all-3g.40gb"})
    sandbox_pool(cluster, "any", "h100-80gb:1", max=8, labels={names.LAYOUT_LABEL: "on-demand"})
    wait_status(cluster, "shared", offer={SHARED: 3}, size=0)
    wait_status(cluster, "cut", offer={HALF: 2}, size=0)

    # It would take a new node's card whole, were that offered before it is cut.
    whole = create(cluster, "cut", tolerations=[{"operator": "Exists"}])
    asks = [("shared", SHARED)] * 3 + [("cut", HALF)] * 3 + [("any", HALF), ("any", SMALL)]
    pods = [create(cluster, *ask) for ask in asks]
    assert len({runs_on(cluster, name) for name in pods}) == 4
    assert f"A new node of pool cut has no {GPU}" in said(cluster, whole, "NoPool")
    assert "nodeName" not in cluster.pod(whole)["spec"]
    for pool, count in {"shared": 1, "cut": 2, "any": 1}.items():
        wait_status(cluster, pool, size=count, ready=count, arriving=0)
        assert sizes(cluster, pool) == [count]

    # There is room beside those two slices, so this is cut and not bought.
    assert runs_on(cluster, create(cluster, "any", SMALL)) == nodes_of(cluster, "any")[0]
    assert sizes(cluster, "any") == [1]

    # A user's pods keep their node even if they carry the label of gpuyard's placeholders.
    cluster.sandbox.kubectl("label", "pods", *pods[:3], f"{names.PLACEHOLDER_LABEL}=mine")

    # Of two nodes, the one that still runs a pod stays.
    edit(cluster, "cut", idleTimeout="1s")
    edit(cluster, "shared", idleTimeout="1s")
    busy = runs_on(cluster, pods[3])
    for name in pods[4:6]:
        cluster.delete(name)
    eventually(lambda: nodes_of(cluster, "cut") == [busy])
    assert runs_on(cluster, pods[3]) == busy
    assert sizes(cluster, "shared") == sizes(cluster, "cut") == [1]


def test_a_slow_driver_and_a_killed_controller_buy_no_second_node(cluster):
    cluster.set_policy("late", nodeSelector={names.POOL_LABEL: "late"}, driver={"source": "host"})
    sandbox_pool(cluster, "late", "l4:1", max=8)
    pool_fault(cluster, "late", "no-driver")
    name = create(cluster, "late")
    said(cluster, name, "Buying")
    (node,) = eventually(lambda: nodes_of(cluster, "late"))
    cluster.wait_reason(node, "Ready", "DriverMissing")

    selector = f"app.kubernetes.io/name={names.CONTROLLER}"
    (controller,) = cluster.api("list", kinds.POD, dict, labels=selector)
    for pid in cluster.processes_of(controller, "gpuyard.controller"):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    said(cluster, name, "Buying", count=2)
    assert names.STARTUP_TAINT in taints(cluster, node)

    cluster.sandbox.node(node).machine.install_driver()
    assert runs_on(cluster, name) == node
    assert sizes(cluster, "late") == [1]
    assert wait_status(cluster, "late", ready=1)["shape"]["pciId"]


def test_a_stock_out_moves_on_to_the_next_zone_and_a_quota_to_the_next_pool(cluster):
    team = {"team": "x"}
    sandbox_pool(cluster, "best", "l4:1", zones=("a", "b", "c"), priority=9, labels=team)
    sandbox_pool(cluster, "spare", "t4:1", max=1, labels=team)
    pool_fault(cluster, "best-a", "stock-out")
    pool_fault(cluster, "best-b", "quota")
    first = create(cluster, team)
    assert runs_on(cluster, first) in nodes_of(cluster, "spare")
    assert "OutOfStock" in said(cluster, first, "PoolBackedOff")
    status = wait_status(cluster, "best", CanGrow="PoolBackedOff", size=0)
    assert [group["reason"] for group in status["groups"][1:]] == ["QuotaExceeded"] * 2
    assert sizes(cluster, "best") == [0, 0, 0]

    second = create(cluster, team)
    assert "simulated quota" in said(cluster, second, "PoolBackedOff")
    assert "simulated quota" in str(as_json("why", second, sandbox=cluster.sandbox)[1])
    pool_fault(cluster, "best-a", "slow-boot", 3600)
    edit(cluster, "best", retry=1)
    eventually(lambda: sizes(cluster, "best") == [1, 0, 0])


def test_machines_whose_gpus_never_come_are_replaced_twice_and_no_more(cluster):
    cluster.set_policy("dud", nodeSelector={names.POOL_LABEL: "dud"}, driver={"source": "host"})
    sandbox_pool(cluster, "dud", "l4:1", max=1)
    pool_fault(cluster, "dud", "no-driver")
    name = create(cluster, "dud")
    (node,) = eventually(lambda: nodes_of(cluster, "dud"))
    cluster.wait_reason(node, "Ready", "DriverMissing")
    # The agent tolerates this taint, so it can report first. The scaler would then blame the taint.
    eventually(lambda: "node.kubernetes.io/not-ready" not in taints(cluster, node))
    pool_fault(cluster, "dud", "never-join")
    edit(cluster, "dud", bootTimeout="5s")
    assert "No NVIDIA driver" in said(cluster, "dud", "GpusNeverCame")
    assert "did not join" in said(cluster, name, "PoolStopped")
    wait_status(cluster, "dud", CanGrow="PoolStopped", failedBoots=3, size=0)
    assert len(cluster.events("dud", "NeverJoined")) == 2
    assert (nodes_of(cluster, "dud"), sizes(cluster, "dud")) == ([], [0])


def test_an_image_whose_module_and_libraries_differ_is_bought_once(cluster):
    sandbox_pool(cluster, "skew", "l4:1", max=8)
    pool_fault(cluster, "skew", "driver-mismatch")
    name = create(cluster, "skew")
    message = said(cluster, name, "PoolStopped")
    (node,) = nodes_of(cluster, "skew")
    mismatch = cluster.wait_reason(node, "DriverReady", "DriverMismatch")["message"]
    assert "The kernel module is" in mismatch
    assert mismatch in message
    assert sizes(cluster, "skew") == [1]
    eventually(lambda: "It got no GPUs" in listed(cluster))


def lodge_a_system_pod(cluster):
    """On the one node that is not cordoned, with a budget that allows no eviction."""
    app, meta = {"app": "dns"}, {"name": "dns", "namespace": "kube-system"}
    spec = pod("", gpus=0, spec={"restartPolicy": "Always"})["spec"]
    template = {"metadata": {"labels": app}, "spec": spec}
    for kind, spec in (
        (kinds.DEPLOYMENT, {"selector": {"matchLabels": app}, "template": template}),
        (kinds.DISRUPTION_BUDGET, {"selector": {"matchLabels": app}, "minAvailable": 1}),
    ):
        head = {"apiVersion": kind.api_version, "kind": kind.kind}
        cluster.create({**head, "metadata": meta, "spec": spec})

    def running():
        found = cluster.api("list", kinds.POD, dict, labels="app=dns")
        return [each for each in found if each["status"]["phase"] == "Running"]

    return eventually(running)[0]["metadata"]["name"]


def test_an_idle_node_goes_only_when_nothing_keeps_it_and_a_late_pod_gets_it_back(cluster):
    def kept(why):
        wait_status(cluster, "idle", kept={node: why})

    def patch(name, **parts):
        cluster.api("patch", kinds.NODE, name, parts)

    sandbox_pool(cluster, "idle", "l4:1", min=1, idle_timeout="1s")
    wait_status(cluster, "idle", ready=1)
    (node,) = nodes_of(cluster, "idle")
    kept("The pool's min is 1.")

    patch("system", spec={"unschedulable": True})
    dns = lodge_a_system_pod(cluster)
    shield = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
    patch(node, metadata={"annotations": {shield: "true"}})
    kept(f"It has the annotation {shield}.")
    edit(cluster, "idle", min=0)
    patch(node, metadata={"annotations": {shield: None}})
    kept(f"Pod kube-system/{dns} has no other node to go to.")
    patch("system", spec={"unschedulable": None})
    kept(f"Pod kube-system/{dns} may not be evicted yet.")
    assert taints(cluster, node) == {names.LEAVING_TAINT: "idle"}

    late = create(cluster, "idle")
    assert runs_on(cluster, late) == node
    assert (taints(cluster, node), sizes(cluster, "idle")) == ({}, [1])

    cluster.delete(late)
    cluster.api("delete", kinds.DISRUPTION_BUDGET, "dns", namespace="kube-system")
    wait_status(cluster, "idle", size=0)
    eventually(lambda: not nodes_of(cluster, "idle"))
    said(cluster, dns, "Evicted")
    cluster.api("delete", kinds.DEPLOYMENT, "dns", namespace="kube-system")


def test_a_node_is_not_deleted_before_the_scheduler_has_seen_its_taint(cluster):
    sandbox_pool(cluster, "unseen", "l4:1", min=1, idle_timeout="1s")
    wait_status(cluster, "unseen", ready=1)
    (node,) = nodes_of(cluster, "unseen")
    with ControlPlane(cluster.sandbox).scheduler_stopped():
        edit(cluster, "unseen", min=0)
        wait_status(cluster, "unseen", kept={node: "The scheduler has not seen its taint yet."})
        assert taints(cluster, node) == {names.LEAVING_TAINT: "idle"}
    eventually(lambda: not nodes_of(cluster, "unseen"))
    assert not cluster.placeholders()


def test_a_node_that_is_cordoned_as_it_comes_does_not_stop_the_pod_buying_another(cluster):
    cluster.set_policy("shut", nodeSelector={names.POOL_LABEL: "shut"}, driver={"source": "host"})
    sandbox_pool(cluster, "shut", "l4:1", max=2)
    pool_fault(cluster, "shut", "no-driver")
    name = create(cluster, "shut")
    (node,) = eventually(lambda: nodes_of(cluster, "shut"))
    cluster.wait_reason(node, "Ready", "DriverMissing")
    cluster.api("patch", kinds.NODE, node, {"spec": {"unschedulable": True}})
    pool_fault(cluster, "shut", "slow-boot", 3600)
    cluster.sandbox.node(node).machine.install_driver()
    eventually(lambda: sizes(cluster, "shut") == [2], every=0.5)
    assert not cluster.events(name, "NoPool")


def test_a_pod_that_is_kept_off_its_new_node_buys_no_other(cluster):
    def taint(node):
        return cluster.sandbox.kubectl("taint", "node", node, "a=b:NoSchedule", check=False)

    sandbox_pool(cluster, "odd", "l4:1", max=8, idle_timeout="1s")
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"a": "b"}}}
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    name = create(cluster, "odd", affinity=affinity)

    # This node turns out to have a taint that nothing foretold.
    sandbox_pool(cluster, "taken", "l4:1", max=8, idle_timeout="1s")
    cluster.set_policy("taken", nodeSelector={names.POOL_LABEL: "taken"}, driver={"source": "host"})
    pool_fault(cluster, "taken", "no-driver")
    other = create(cluster, "taken")
    (node,) = eventually(lambda: nodes_of(cluster, "taken"))
    cluster.wait_reason(node, "Ready", "DriverMissing")
    eventually(lambda: not taint(node).returncode)
    cluster.sandbox.node(node).machine.install_driver()

    said(cluster, name, "SchedulerRefused")
    for pool, waiting in {"odd": name, "taken": other}.items():
        assert f"An empty node of pool {pool} did not get" in said(cluster, waiting, "NoPool")
        said(cluster, pool, "Removed")
        assert sizes(cluster, pool) == [0]
        assert len(cluster.events(pool, "Growing")) == 1


def test_a_pool_is_left_alone_when_another_engine_has_it_or_its_object_is_deleted(cluster):
    made = sandbox_pool(cluster, "theirs", "l4:1", min=1)
    wait_status(cluster, "theirs", ready=1)
    (node,) = nodes_of(cluster, "theirs")
    cluster.api("patch", kinds.NODE, node, {"metadata": {"labels": {"karpenter.sh/nodepool": "x"}}})
    edit(cluster, "theirs", min=0, idleTimeout="0s")
    wait_status(cluster, "theirs", Ready="OtherScaler")
    name = cluster.create(pod("", gpus=1, spec={"nodeSelector": {"absent": "label"}}))
    said(cluster, name, "NoPool")
    eventually(lambda: not taints(cluster, node))

    cluster.api("delete", kinds.GPU_POOL, "theirs")
    assert f"nothing will return its nodes: {node}" in listed(cluster)
    assert runs_on(cluster, create(cluster, "theirs")) == node
    head = {"apiVersion": made["apiVersion"], "kind": made["kind"], "metadata": {"name": "theirs"}}
    cluster.create({**head, "spec": made["spec"]})
    assert sizes(cluster, "theirs") == [1]


def test_pods_with_several_replicas_buy_a_node_only_if_it_will_run_them(cluster):
    selector = {names.POOL_LABEL: "weighed"}
    rule = {"resource": GPU, "replicas": 24}
    cluster.set_policy("weighed", nodeSelector=selector, sharing=[rule | {"limitOne": True}])
    sandbox_pool(cluster, "weighed", "t4:1")
    wait_status(cluster, "weighed", offer={GPU: 24}, size=0)
    pods = [cluster.create(pod("", gpus=4, spec={"nodeSelector": selector})) for _ in range(2)]
    assert "limitOne" in said(cluster, pods[0], "NoPool")
    assert "limitOne" in as_json("why", pods[0], sandbox=cluster.sandbox)[1]["fix"]
    doctor = findings(as_json("doctor", sandbox=cluster.sandbox)[1])
    assert "limitOne" in doctor["NoPool"]["message"]
    assert sizes(cluster, "weighed") == [0]

    cluster.set_policy("weighed", nodeSelector=selector, sharing=[rule])
    assert len({runs_on(cluster, name) for name in pods}) == 1
    assert sizes(cluster, "weighed") == [1]
    said(cluster, pods[0], "FewerGpusThanRequested")
    cluster.api("delete", kinds.GPU_POLICY, "weighed")
