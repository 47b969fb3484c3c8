"""The objects of an installation, as a pure function of its options."""

from gpuyard.api import crd, names
from gpuyard.install import rights, workloads
from gpuyard.install.options import InstallOptions
from gpuyard.install.parts import NAME_LABEL, Manifest, labelled, manifest
from gpuyard.kube import kinds

__all__ = ["NAME_LABEL", "InstallOptions", "objects"]

_HIGHEST_USER_PRIORITY = 1_000_000_000


def objects(options: InstallOptions, *, nodes: int = 0) -> list[Manifest]:
    """In the order to apply them. `nodes`, the number that run an agent now, paces an upgrade."""
    modes = ("enforce", "audit", "warn")
    privileged = {f"pod-security.kubernetes.io/{mode}": "privileged" for mode in modes}
    return [
        labelled(manifest(kinds.NAMESPACE, names.NAMESPACE), privileged),
        *(manifest(kinds.CRD, it["metadata"]["name"], spec=it["spec"]) for it in crd.definitions()),
        *rights.objects(),
        manifest(
            kinds.PRIORITY_CLASS,
            names.PLACEHOLDER_PRIORITY,
            value=_HIGHEST_USER_PRIORITY,
            preemptionPolicy="Never",
            description="For pods that hold a free GPU while gpuyard withdraws it.",
        ),
        workloads.controller(options),
        workloads.agent(options, nodes),
    ]
