"""The installed controller, with two replicas and its own rights.

The node `made` has no kubelet and no agent: tests write what those would.
"""

import contextlib
import json
import os
import re
import signal
from pathlib import Path

import msgspec
import pytest

from gpuyard.api import names
from gpuyard.controller.placeholder.controller import MOST_PER_NODE
from gpuyard.kube import kinds
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import GPU, Cluster, eventually, is_ready, pod
from tests.commands import gpuyard
from tests.unit.controller.test_one_bad_node import report as h100_report

HERE = {"namespace": names.NAMESPACE}
SLICE = "nvidia.com/mig-1g.10gb"


@pytest.fixture(scope="module")
def installed(start_sandbox):
    with start_sandbox(NodeSpec("cpu", "none"), install=False) as sandbox, Cluster(sandbox) as it:
        sandbox.install(controller_replicas=2, image_pull_secrets=("registry",))
        yield it


@pytest.fixture
def cluster(installed):
    yield installed
    for each in installed.api("list", kinds.GPU_POLICY, dict):
        installed.api("delete", kinds.GPU_POLICY, each["metadata"]["name"])


@pytest.fixture
def gpu(cluster):
    if not cluster.node("gpu"):
        cluster.sandbox.add_node(NodeSpec("gpu", "t4:2", labels={"pool": "real"}))
    cluster.wait_allocatable("gpu", 2)


@pytest.fixture
def made(cluster):
    status = {"allocatable": {"pods": "20", GPU: "8", SLICE: "7"}}
    cluster.create(thing(kinds.NODE, "made", {"labels": {"pool": "made"}}, status=status))
    cluster.create(thing(kinds.GPU_NODE, "made"))
    yield
    cluster.api("delete", kinds.GPU_NODE, "made")
    cluster.api("delete", kinds.NODE, "made")
    eventually(lambda: not placeholders(cluster))


def thing(kind, name, metadata=None, **fields):
    metadata = {"name": name, **(metadata or {})}
    return {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata, **fields}


def report(cluster, node="made", **status):
    cluster.api("patch", kinds.GPU_NODE, node, {"status": status}, subresource="status")


def apply_policy(cluster, name, pool, **spec):
    spec = {"nodeSelector": {"pool": pool}, **spec}
    return cluster.api("apply", thing(kinds.GPU_POLICY, name, spec=spec))["metadata"]["generation"]


def shared(replicas, *gpus):
    return [{"resource": GPU, "replicas": replicas, "gpus": gpus}]


def wait_policy(cluster, name, reason, type="Ready"):
    """The condition, with the counts beside it, once it is about the newest generation."""

    def reached():
        policy = cluster.get(kinds.GPU_POLICY, name)
        status = policy.get("status", {})
        found = next((each for each in status.get("conditions", []) if each["type"] == type), {})
        assert found.get("reason") == reason, status
        assert found["observedGeneration"] == policy["metadata"]["generation"]
        return found | {"counts": (status["nodes"], status["applied"])}

    return eventually(reached)


def withdrawal(id, resource=GPU, count=1):
    return {"id": id, "resource": resource, "count": count}


def placeholders(cluster):
    return cluster.api("list", kinds.POD, dict, labels=names.PLACEHOLDER_LABEL)


def wait_placeholders(cluster, *ids):
    """Exactly these, and all bound."""

    def reached():
        found = sorted(placeholders(cluster), key=id_of)
        assert [id_of(each) for each in found] == list(ids)
        return all(each["spec"].get("nodeName") for each in found) and found

    def id_of(placeholder):
        return placeholder["metadata"]["labels"][names.PLACEHOLDER_LABEL]

    return eventually(reached)


def uid(thing):
    return thing["metadata"]["uid"]


def lease(cluster):
    return cluster.get(kinds.LEASE, names.CONTROLLER, names.NAMESPACE).get("spec", {})


def replicas(cluster):
    """The leader's pod, then the standby's, once both are ready."""

    def both():
        labels, holder = f"app.kubernetes.io/name={names.CONTROLLER}", lease(cluster)
        pods = cluster.api("list", kinds.POD, dict, labels=labels)
        pods.sort(key=lambda each: each["metadata"]["name"] != holder.get("holderIdentity"))
        assert [is_ready(each) for each in pods] == [True, True]
        assert pods[0]["metadata"]["name"] == holder.get("holderIdentity")
        return pods

    return eventually(both)


def metrics(cluster, replica):
    path = kinds.POD.path(replica["metadata"]["name"], names.NAMESPACE)
    url = f"{path}:{names.CONTROLLER_PORT}/proxy/metrics"
    return cluster.sandbox.kubectl("get", "--raw", url).stdout


def writes(cluster, resources):
    """The API server's own counts of requests, which include those that changed nothing."""
    page = cluster.sandbox.kubectl("get", "--raw", "/metrics").stdout
    counter = rf'apiserver_request_total.*,resource="({resources})".*verb="(?!GET|LIST|WATCH)'
    kubelets = r'.*resource="nodes".*subresource="status"'
    return {it for it in page.splitlines() if re.match(counter, it) and not re.match(kubelets, it)}


def test_no_gpu_nodes_is_a_normal_state_before_the_first_and_after_the_last(cluster, request):
    apply_policy(cluster, "zero", "made")
    assert wait_policy(cluster, "zero", "NoNodes")["counts"] == (0, 0)
    request.getfixturevalue("made")
    assert wait_policy(cluster, "zero", "Applying")["counts"] == (1, 0)
    cluster.api("delete", kinds.NODE, "made")
    ready = wait_policy(cluster, "zero", "NoNodes")
    assert (ready["status"], ready["counts"]) == ("True", (0, 0))
    leader, standby = replicas(cluster)
    for replica, leading in ((leader, 1), (standby, 0)):
        assert replica["status"]["containerStatuses"][0]["restartCount"] == 0
        assert f"gpuyard_controller_leading {leading}" in metrics(cluster, replica)


def test_editing_replicas_takes_effect_live_and_the_node_shows_the_generation(cluster, gpu):
    agent = cluster.agent("gpu")["status"]["containerStatuses"][0]["containerID"]
    for generation, count in ((1, 2), (2, 5)):
        apply_policy(cluster, "live", "real", sharing=shared(count))
        cluster.wait_allocatable("gpu", 2 * count)
        assert wait_policy(cluster, "live", "Applied")["counts"] == (1, 1)
        assert cluster.report("gpu")["policy"] == {"name": "live", "generation": generation}
    assert cluster.agent("gpu")["status"]["containerStatuses"][0]["containerID"] == agent
    eventually(lambda: len(cluster.events("live", "Applied")) == 2)


def test_a_bad_policy_leaves_nodes_on_their_last_good_one_and_says_why(cluster, gpu):
    apply_policy(cluster, "bad", "real", sharing=shared(2))
    wait_policy(cluster, "bad", "Applied")
    cluster.wait_allocatable("gpu", 4)

    apply_policy(cluster, "bad", "real", sharing=shared(3, 0, 1) + shared(4, 1))
    invalid = wait_policy(cluster, "bad", "Invalid")
    assert "spec.sharing[1].resource: an earlier rule" in invalid["message"]
    assert (invalid["status"], invalid["counts"]) == ("False", (1, 0))
    eventually(lambda: "earlier rule" in str(cluster.condition("gpu", "PolicyApplied")))
    assert eventually(lambda: cluster.events("bad", "Invalid"))[0]["type"] == "Warning"

    apply_policy(cluster, "bad", "real", sharing=shared(3), mig={"layout": "all-balnced"})
    eventually(lambda: "all-balnced" in wait_policy(cluster, "bad", "Refused")["message"])
    assert cluster.report("gpu")["policy"] == {"name": "bad", "generation": 1}
    assert cluster.allocatable("gpu") == 4


def test_a_tie_is_reported_on_both_policies_until_a_priority_breaks_it(cluster, made):
    for name in ("tie-a", "tie-b"):
        apply_policy(cluster, name, "made")
    for name, nodes in (("tie-a", 1), ("tie-b", 0)):
        tied = wait_policy(cluster, name, "Tied")
        assert tied["message"].startswith("On made: tie-a, tie-b tie, and tie-a is first")
        assert tied["counts"] == (nodes, 0)
    apply_policy(cluster, "tie-b", "made", priority=1)
    wait_policy(cluster, "tie-a", "NoNodes")
    assert wait_policy(cluster, "tie-b", "Applying")["counts"] == (1, 0)


def test_a_label_that_overrides_the_layout_is_reported_while_it_is_there(cluster, made):
    apply_policy(cluster, "cut", "made", mig={"layout": "all-balanced"})
    cluster.sandbox.kubectl("label", "node", "made", f"{names.LAYOUT_LABEL}=all-disabled")
    overridden = wait_policy(cluster, "cut", "NodeLabel", "LayoutOverridden")
    assert "On made: all-disabled replaces all-balanced." in overridden["message"]
    eventually(lambda: cluster.events("cut", "LayoutOverridden"))
    cluster.sandbox.kubectl("label", "node", "made", f"{names.LAYOUT_LABEL}-")
    eventually(lambda: len(cluster.get(kinds.GPU_POLICY, "cut")["status"]["conditions"]) == 1)


def test_each_withdrawal_has_one_placeholder_until_it_or_its_node_goes(cluster, made):
    cluster.sandbox.kubectl("cordon", "made")
    first, second = withdrawal("a", count=3), withdrawal("b", SLICE)
    unsound = [withdrawal("c", "cpu"), withdrawal("d e"), withdrawal("f", count=0)]
    report(cluster, withdrawals=[*unsound, first, second])
    a, b = wait_placeholders(cluster, "a", "b")
    assert a["spec"]["containers"][0]["resources"]["requests"] == {GPU: "3"}
    assert (a["spec"]["nodeName"], a["spec"]["preemptionPolicy"]) == ("made", "Never")
    assert a["spec"]["imagePullSecrets"] == [{"name": "registry"}]
    assert "volumes" not in a["spec"]
    eventually(lambda: len(cluster.events("made", "BadWithdrawal")) == 3)
    report(cluster, withdrawals=[second])
    assert uid(wait_placeholders(cluster, "b")[0]) == uid(b)
    cluster.api("delete", kinds.NODE, "made")
    eventually(lambda: not placeholders(cluster))


def test_a_node_gets_only_so_many_placeholders_and_the_rest_wait_their_turn(cluster, made):
    ids = [f"{number:03}" for number in range(200)]
    report(cluster, withdrawals=[withdrawal(id) for id in ids])

    def present():
        found = placeholders(cluster)
        return sorted(each["metadata"]["labels"][names.PLACEHOLDER_LABEL] for each in found)

    eventually(lambda: present() == ids[:MOST_PER_NODE])
    report(cluster, withdrawals=[withdrawal(id) for id in ids[1:]])
    eventually(lambda: present() == ids[1 : MOST_PER_NODE + 1])


def test_an_impossible_report_stops_cuts_on_its_own_node_alone(cluster, made):
    on_demand = {"labels": {names.LAYOUT_LABEL: "on-demand"}}
    cluster.api("patch", kinds.NODE, "made", {"metadata": on_demand})
    cluster.create(thing(kinds.NODE, "sound", on_demand, status={"allocatable": {"pods": "9"}}))
    cluster.create(thing(kinds.GPU_NODE, "sound"))
    # Within the schema's bounds, and a division by zero for the planner.
    report(cluster, **msgspec.to_builtins(h100_report("GPU-bad", {"compute_slices": 0})))
    report(cluster, "sound", **msgspec.to_builtins(h100_report()))
    anywhere = {"tolerations": [{"operator": "Exists"}]}
    name = cluster.create(pod(None, resource="nvidia.com/mig-3g.40gb", spec=anywhere))
    try:
        eventually(lambda: cluster.get(kinds.GPU_NODE, "sound").get("spec", {}).get("onDemand"))
        eventually(lambda: cluster.events("made", "InvalidReport"))
        assert "InvalidReport" in gpuyard("status", sandbox=cluster.sandbox).stdout
    finally:
        cluster.delete(name)
        cluster.api("delete", kinds.GPU_NODE, "sound")
        cluster.api("delete", kinds.NODE, "sound")


def test_a_placeholder_that_fails_or_is_deleted_is_replaced(cluster, made):
    def other_than(old):
        return eventually(
            lambda: uid(new := wait_placeholders(cluster, "a")[0]) != uid(old) and new
        )

    report(cluster, withdrawals=[withdrawal("a")])
    [first] = wait_placeholders(cluster, "a")
    name, failed = first["metadata"]["name"], {"status": {"phase": "Failed"}}
    cluster.api("patch", kinds.POD, name, failed, subresource="status", **HERE)
    second = other_than(first)
    cluster.api("delete", kinds.POD, name, **HERE)
    assert other_than(second)["status"]["phase"] == "Pending"


def test_a_placeholder_runs_on_a_real_node(cluster, gpu):
    report(cluster, "gpu", withdrawals=[withdrawal("real")])
    eventually(lambda: wait_placeholders(cluster, "real")[0]["status"]["phase"] == "Running")
    report(cluster, "gpu", withdrawals=None)
    eventually(lambda: not placeholders(cluster))


def test_a_layout_evicts_only_with_leave_only_its_nodes_gpu_pods_and_within_budgets(cluster, made):
    def running(node="made", gpus=1, **metadata):
        manifest = pod(None, gpus=gpus, spec={"nodeName": node, "terminationGracePeriodSeconds": 0})
        manifest["metadata"] |= metadata
        name = cluster.create(manifest)
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        at = {"namespace": "default", "subresource": "status"}
        cluster.api("patch", kinds.POD, name, {"status": status}, **at)
        return name

    def blocked_under(generation):
        blocked_by = [f"default/{name}" for name in (*spared, plain, guarded)]
        layout = {"name": "all-balanced", "state": "pending", "blockedBy": blocked_by}
        report(cluster, policy={"name": "evict", "generation": generation}, layout=layout)

    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "theirs"}
    template = {"metadata": {"labels": {"a": "b"}}, "spec": pod("nowhere")["spec"]}
    template["spec"]["restartPolicy"] = "Always"
    spec = {"selector": {"matchLabels": {"a": "b"}}, "template": template}
    default = {"namespace": "default"}
    owner["uid"] = uid(cluster.api("create", thing(kinds.DAEMON_SET, "theirs", default, spec=spec)))
    spared = [running(gpus=0), running("elsewhere"), running(ownerReferences=[owner])]
    plain, guarded = running(), running(labels={"guarded": "yes"})
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"guarded": "yes"}}}
    cluster.create(thing(kinds.DISRUPTION_BUDGET, "guard", default, spec=budget))

    blocked_under(apply_policy(cluster, "evict", "made", mig={"layout": "all-balanced"}))
    eventually(lambda: "is pending" in wait_policy(cluster, "evict", "Applying")["message"])
    assert cluster.pod(plain)

    mig = {"layout": "all-balanced", "evict": True}
    blocked_under(apply_policy(cluster, "evict", "made", mig=mig))
    [refusal] = eventually(lambda: cluster.events(guarded, "EvictionRefused"))
    assert "disruption budget" in refusal["message"]
    assert "all-balanced" in cluster.events(plain, "Evicted")[0]["message"]
    assert not cluster.pod(plain)

    cluster.api("delete", kinds.DISRUPTION_BUDGET, "guard", **default)
    spared.append(running(name=plain))
    eventually(lambda: not cluster.pod(guarded))
    assert all(cluster.pod(name) for name in spared)
    cluster.clear()


def test_a_settled_cluster_gets_no_writes_but_the_lease(cluster, gpu):
    apply_policy(cluster, "settled", "real", sharing=shared(2))
    wait_policy(cluster, "settled", "Applied")

    def quiet_between_renewals():
        resources = "gpupolicies|gpunodes|nodes|pods|events|daemonsets"
        before, renewals = writes(cluster, resources), set()
        eventually(lambda: renewals.add(lease(cluster)["renewTime"]) or len(renewals) == 3)
        assert writes(cluster, resources) == before
        return before

    eventually(quiet_between_renewals)


def test_a_standby_takes_over_from_a_stopped_and_from_a_killed_leader(cluster, made):
    def fail_over(stop):
        """Whether the Lease was left free on the way."""
        leader, _ = replicas(cluster)
        before = cluster.get(kinds.LEASE, names.CONTROLLER, names.NAMESPACE)
        transitions = before["spec"]["leaseTransitions"]
        stop(leader)
        cluster.api("delete", kinds.POD, leader["metadata"]["name"], **HERE)
        eventually(lambda: lease(cluster)["leaseTransitions"] == transitions + 1)
        successor, _ = replicas(cluster)
        eventually(lambda: 'seconds_count{loop="policies"}' in metrics(cluster, successor))
        since = f"resourceVersion={before['metadata']['resourceVersion']}&timeoutSeconds=1"
        url = f"{kinds.LEASE.path(**HERE)}?watch=true&{since}"
        changes = cluster.sandbox.kubectl("get", "--raw", url).stdout.splitlines()
        return any("holderIdentity" not in json.loads(it)["object"]["spec"] for it in changes)

    def kill(leader):
        killed = 0
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                runs_it = b"-m\0gpuyard.controller\0" in (process / "cmdline").read_bytes()
                if runs_it and uid(leader) in (process / "mountinfo").read_text():
                    os.kill(int(process.name), signal.SIGKILL)
                    killed += 1
        assert killed == 1

    apply_policy(cluster, "steady", "made")
    wait_policy(cluster, "steady", "Applying")
    report(cluster, withdrawals=[withdrawal("a")])
    [placeholder] = wait_placeholders(cluster, "a")
    before = writes(cluster, "gpupolicies")
    assert fail_over(lambda leader: None)
    assert not fail_over(kill)
    assert writes(cluster, "gpupolicies") == before
    report(cluster, withdrawals=[withdrawal("a"), withdrawal("b")])
    assert uid(wait_placeholders(cluster, "a", "b")[0]) == uid(placeholder)


def test_a_node_with_no_card_is_looked_at_again_after_its_next_boot(cluster):
    def looked_at_in_this_boot():
        node = cluster.node("cpu")
        boot = node["status"]["nodeInfo"]["bootID"]
        return node["metadata"]["labels"].get(names.NO_GPU_LABEL) == boot and boot

    first = eventually(looked_at_in_this_boot)
    eventually(lambda: not cluster.agent("cpu"))
    cluster.sandbox.node("cpu").reboot()
    eventually(lambda: looked_at_in_this_boot() not in (False, first))
