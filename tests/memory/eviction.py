"""The Eviction API, with the status of each PodDisruptionBudget worked out on the spot."""

import math

from gpuyard.kube import kinds
from tests.memory.selectors import selects
from tests.memory.status import Refusal


def evict(store, ref, uid):
    """Deletes the pod, or raises the Refusal that its disruption budgets call for."""
    pod = store.get(ref)
    if pod["status"].get("phase") == "Running" and "deletionTimestamp" not in pod["metadata"]:
        budgets = [
            each["spec"]
            for each in _in_namespace(store, kinds.DISRUPTION_BUDGET, ref.namespace)
            if selects(each["spec"].get("selector"), pod)
        ]
        if len(budgets) > 1:
            raise Refusal(500, "", "This pod has more than one PodDisruptionBudget.")
        if budgets and not _allows(budgets[0], pod, _in_namespace(store, kinds.POD, ref.namespace)):
            message = "Cannot evict pod as it would violate the pod's disruption budget."
            raise Refusal(429, "TooManyRequests", message)
    return store.delete(ref, uid)


def _allows(budget, pod, pods):
    # Kubernetes takes the expected number from the pods' owner. Here it is the pods that exist.
    pods = [each for each in pods if selects(budget["selector"], each)]
    if "maxUnavailable" in budget:
        desired = len(pods) - _count(budget["maxUnavailable"], len(pods))
    else:
        desired = _count(budget.get("minAvailable", 0), len(pods))
    healthy = sum(map(_healthy, pods))
    if not _healthy(pod):
        always = budget.get("unhealthyPodEvictionPolicy") == "AlwaysAllow"
        if always or healthy >= desired > 0:
            return True
    return healthy > desired


def _count(amount, total):
    return amount if isinstance(amount, int) else math.ceil(int(amount.rstrip("%")) * total / 100)


def _healthy(pod):
    conditions = pod["status"].get("conditions", ())
    ready = any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)
    return ready and "deletionTimestamp" not in pod["metadata"]


def _in_namespace(store, kind, namespace):
    return [each for each in store.list(kind) if each["metadata"]["namespace"] == namespace]
