"""The check that each GPU node's runtime has the handler of the RuntimeClass `nvidia`."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec import field

from gpuyard.diagnose.cluster_view import ClusterView
from gpuyard.diagnose.doctor.findings import Finding
from gpuyard.install.manifests import RUNTIME_CLASS
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import Forbidden, NotFound
from gpuyard.kube.objects import KubeStruct


class Scheduling(KubeStruct, frozen=True):
    """The nodes to which a RuntimeClass confines its pods."""

    node_selector: dict[str, str] = field(default_factory=dict)


class RuntimeClass(KubeStruct, frozen=True):
    """The fields of a RuntimeClass that decide where its pods can start."""

    handler: str = ""
    scheduling: Scheduling = Scheduling()


async def read(client: Client) -> RuntimeClass | None:
    """Returns the RuntimeClass `nvidia`, or None if it is absent or may not be read."""
    with suppress(NotFound, Forbidden):
        return await client.get(kinds.RUNTIME_CLASS, RUNTIME_CLASS, RuntimeClass)
    return None


def examine(runtime_class: RuntimeClass | None, view: ClusterView) -> Iterator[Finding]:
    """Yields a finding for each node that lacks the handler: a note if no pod uses the class."""
    if runtime_class is None:
        return
    handler, selector = runtime_class.handler, runtime_class.scheduling.node_selector
    pods = (pod for pods in view.pods.values() for pod in pods)
    in_use = any(pod.spec.runtime_class_name == RUNTIME_CLASS for pod in pods)
    for node in view.nodes:
        handlers = node.status.host.runtime.handlers
        selected = selector.items() <= node.node.metadata.labels.items()
        if selected and handlers and handler not in handlers:
            yield Finding(
                "RuntimeHandlerMissing",
                f"The RuntimeClass {RUNTIME_CLASS} has the handler {handler}, and the node's "
                f"runtime is set up only for {', '.join(handlers)}. Pods that name the class may "
                "not start there.",
                "Drop runtimeClassName from those pods, which do not need it. Or delete the class "
                "and create your own, with a handler that every GPU node has: gpuyard keeps that.",
                (node.name,),
                problem=in_use,
            )
