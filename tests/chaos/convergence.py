"""Whether the cluster is at rest, with every GPU on offer as its policy says."""

from collections import Counter

from gpuyard.api import names
from gpuyard.api.driver import DRIVER_ROLLOUT
from gpuyard.kube import kinds
from gpuyard.model.fractions import fraction_resource
from gpuyard.planner.repair import MAX_RESETS_PER_DAY
from gpuyard.sandbox.simulator import mig
from gpuyard.sandbox.simulator.store import Store
from tests.chaos.scene import POLICY_LABEL
from tests.chaos.witness import fault_of
from tests.cluster import dra
from tests.cluster.helpers import is_ready
from tests.commands import gpuyard


def unrest(cluster, offers):
    """What is not so yet. `offers` has each node's resources, or None where they are on demand."""
    found = []
    pods = cluster.api("list", kinds.POD, dict, namespace=names.NAMESPACE)
    for pod in pods:
        meta = pod["metadata"]
        passing = names.PLACEHOLDER_LABEL in meta["labels"] or "deletionTimestamp" in meta
        if pod["spec"].get("nodeName") in offers and (passing or not is_ready(pod)):
            found.append(f"{meta['name']} is not at rest")
    lease = cluster.get(kinds.LEASE, names.CONTROLLER, names.NAMESPACE)["spec"]
    if lease.get("holderIdentity") not in [
        pod["metadata"]["name"] for pod in pods if is_ready(pod)
    ]:
        found.append("no controller leads")
    for node, offer in offers.items():
        found += [f"{node}: {each}" for each in _of_node(cluster, node, offer)]
    return found


def _of_node(cluster, name, offer):
    node, report = cluster.node(name), cluster.report(name)
    if not is_ready(node) or node["spec"].get("taints"):
        yield f"not ready, or tainted: {node['spec'].get('taints')}"
    if (ready := cluster.condition(name, "Ready")).get("reason") != "Offered":
        yield ready.get("message", "no report")
    for gpu in report.get("gpus", ()):
        if gpu["state"] != "Ready" or gpu.get("withheld") or gpu.get("fault"):
            yield f"GPU {gpu.get('index')}: {gpu['reason']} {gpu.get('withheld', '')}"
    policy = cluster.get(kinds.GPU_POLICY, node["metadata"]["labels"].get(POLICY_LABEL, name))
    if report.get("policy") != {key: policy["metadata"][key] for key in ("name", "generation")}:
        yield f"runs the policy {report.get('policy')}"
    if (rollout := cluster.condition(name, DRIVER_ROLLOUT)) and rollout["reason"] != "UpToDate":
        yield rollout["message"]
    if report.get("withdrawals") or report.get("layout", {}).get("state", "success") != "success":
        yield f"is changing: {report.get('withdrawals')} {report.get('layout')}"
    if policy["spec"].get("allocation") == "dra":
        devices = dra.devices(cluster, name)
        if "gpu-0" not in devices or any(each.get("taints") for each in devices.values()):
            yield "has not published its GPU, or has tainted it"
    else:
        yield from _of_allocatable(node, offer or _as_cut(cluster.sandbox.node(name)), report)


def _of_allocatable(node, offer, report):
    """A GPU keeps its fractions when their pods have ended, and is not offered whole meanwhile."""
    due = Counter(offer)
    for gpu in report.get("gpus", ()):
        due.update(fraction_resource(each["gib"]) for each in gpu.get("fractions", ()))
        due[names.GPU_RESOURCE] -= bool(gpu.get("fractions"))
    allocatable = node["status"]["allocatable"]
    shown = {key: int(n) for key, n in allocatable.items() if "nvidia" in key and n != "0"}
    if shown != +due:
        yield f"offers {shown}, not {dict(+due)}"


def _as_cut(node):
    """The resources that the hardware itself has."""
    found = Counter()
    for card in Store(str(node.root)).read()["cards"]:
        slices = (f"nvidia.com/mig-{each['profile']['name']}" for each, _ in mig.devices(card))
        found.update(slices if card["mig"] else [names.GPU_RESOURCE])
    return dict(found)


def release_at_daily_limit(cluster, nodes):
    """Plays the operator for a GPU that has reached its daily limit of faults or of resets.

    A release waives the signals that the GPU shows, so it waits until the hardware is well.
    """
    for node in nodes:
        cards = Store(str(cluster.sandbox.node(node).root)).read()["cards"]
        well = {card["uuid"] for card in cards if not fault_of(card)}
        gpu_node = cluster.get(kinds.GPU_NODE, node) or {}
        for gpu in gpu_node.get("status", {}).get("gpus", ()):
            repair = gpu_node.get("spec", {}).get("repairs", {}).get(gpu.get("uuid"), {})
            used_up = len(repair.get("resets", ())) >= MAX_RESETS_PER_DAY
            given_up = used_up and repair["step"] == "Failed" and gpu.get("fault")
            if (gpu.get("faultNeedsRelease") or given_up) and gpu["uuid"] in well:
                gpuyard("gpu", "release", node, gpu["uuid"], sandbox=cluster.sandbox)
