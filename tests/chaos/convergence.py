"""Whether the cluster is at rest, with every GPU on offer as its policy says."""

from collections import Counter

from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.sandbox.simulator import mig
from gpuyard.sandbox.simulator.store import Store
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
    generation = cluster.get(kinds.GPU_POLICY, name)["metadata"]["generation"]
    if report.get("policy") != {"name": name, "generation": generation}:
        yield f"runs the policy {report.get('policy')}"
    if report.get("withdrawals") or report.get("layout", {}).get("state", "success") != "success":
        yield f"is changing: {report.get('withdrawals')} {report.get('layout')}"
    allocatable = node["status"]["allocatable"]
    shown = {key: int(n) for key, n in allocatable.items() if "nvidia" in key and n != "0"}
    if shown != (due := offer or _as_cut(cluster.sandbox.node(name))):
        yield f"offers {shown}, not {due}"


def _as_cut(node):
    """The resources that the hardware itself has."""
    found = Counter()
    for card in Store(str(node.root)).read()["cards"]:
        slices = (f"nvidia.com/mig-{each['profile']['name']}" for each, _ in mig.devices(card))
        found.update(slices if card["mig"] else [names.GPU_RESOURCE])
    return dict(found)


def release_struck_out(cluster, nodes):
    """The third fault in a day keeps a GPU out until an operator releases it, as this one does."""
    for node in nodes:
        for gpu in cluster.report(node).get("gpus", ()):
            if "until `gpuyard gpu release`" in gpu.get("message", ""):
                gpuyard("gpu", "release", node, gpu["uuid"], sandbox=cluster.sandbox)
