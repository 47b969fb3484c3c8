"""Pods and nodes as the scheduler sees them."""

from collections import Counter

from gpuyard.kube import objects
from gpuyard.model.quantity import amounts


def requests(pod: objects.Pod) -> dict[str, int]:
    """What the scheduler counts for a pod, with CPU in millicores and no zeros."""
    sidecars: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in pod.spec.init_containers:
        if container.restart_policy == "Always":
            sidecars += _asked(container.resources)
        else:
            # It runs beside the sidecars that are listed before it.
            peak |= sidecars + _asked(container.resources)
    running = sum((_asked(container.resources) for container in pod.spec.containers), sidecars)
    return dict((running | peak) + Counter(amounts(pod.spec.overhead)))


def _asked(resources: objects.Resources) -> Counter[str]:
    return Counter(amounts(resources.limits | resources.requests))
