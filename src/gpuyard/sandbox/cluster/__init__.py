"""A real Kubernetes in Linux namespaces: a control plane, and nodes that run real pods."""

from gpuyard.sandbox.cluster.sandbox import Sandbox
from gpuyard.sandbox.cluster.spec import NodeSpec

__all__ = ["NodeSpec", "Sandbox"]
