"""The objects of an installation, as a pure function of its options."""

from gpuyard.api import crd, names
from gpuyard.install import platforms, rights, workloads
from gpuyard.install.options import InstallOptions, Platform
from gpuyard.install.parts import NAME_LABEL, Manifest, labelled, manifest
from gpuyard.kube import kinds

# Manifests written for NVIDIA's stack name it.
RUNTIME_CLASS = "nvidia"

_HIGHEST_USER_PRIORITY = 1_000_000_000
# The agents' port has the name that monitors written for dcgm-exporter look for.
_METRICS = {
    names.AGENT: ("gpu-metrics", names.AGENT_PORT),
    names.CONTROLLER: ("metrics", names.CONTROLLER_PORT),
}


def objects(options: InstallOptions, *, nodes: int = 0) -> list[Manifest]:
    """In the order to apply them. `nodes`, the number that run an agent now, paces an upgrade."""
    handler = platforms.runtime_handler(options.platform)
    runtime_class = manifest(kinds.RUNTIME_CLASS, RUNTIME_CLASS, handler=handler)
    return [
        namespace(options.platform),
        *(manifest(kinds.CRD, it["metadata"]["name"], spec=it["spec"]) for it in crd.definitions()),
        _critical_pods_quota(),
        *rights.objects(options.platform),
        manifest(
            kinds.PRIORITY_CLASS,
            names.PLACEHOLDER_PRIORITY,
            value=_HIGHEST_USER_PRIORITY,
            preemptionPolicy="Never",
            description="For pods that hold a free GPU while gpuyard withdraws it.",
        ),
        *([runtime_class] if options.runtime_class else ()),
        *map(_service, _METRICS),
        *(map(_monitor, _METRICS) if options.service_monitor else ()),
        workloads.controller(options),
        workloads.agent(options, nodes),
    ]


def namespace(platform: Platform) -> Manifest:
    modes = ("enforce", "audit", "warn")
    privileged = {f"pod-security.kubernetes.io/{mode}": "privileged" for mode in modes}
    made = labelled(manifest(kinds.NAMESPACE, names.NAMESPACE), privileged)
    if platform == "openshift":
        # Otherwise OpenShift rewrites those labels, and gives the pods the cluster's node selector.
        labelled(made, {"security.openshift.io/scc.podSecurityLabelSync": "false"})
        made["metadata"]["annotations"] = {"openshift.io/node-selector": ""}
    return made


def _critical_pods_quota() -> Manifest:
    """GKE admits the system priority classes only in a namespace with a quota scoped to them.

    The scope alone does that. With a `hard` limit, however large, the API server would refuse pods
    until the quota's status is computed, and would then write that status for each new pod.
    """
    classes = ["system-node-critical", "system-cluster-critical"]
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": classes}
    spec = {"scopeSelector": {"matchExpressions": [scope]}}
    return manifest(kinds.RESOURCE_QUOTA, "gpuyard-critical-pods", spec=spec)


def _service(name: str) -> Manifest:
    port_name, port = _METRICS[name]
    spec = {
        "clusterIP": "None",
        # A node in trouble is the one whose metrics matter most.
        "publishNotReadyAddresses": True,
        "selector": {NAME_LABEL: name},
        "ports": [{"name": port_name, "port": port, "targetPort": port}],
    }
    return labelled(manifest(kinds.SERVICE, name, spec=spec), {NAME_LABEL: name})


def _monitor(name: str) -> Manifest:
    endpoint = {"port": _METRICS[name][0], "path": "/metrics"}
    spec = {"selector": {"matchLabels": {NAME_LABEL: name}}, "endpoints": [endpoint]}
    return manifest(kinds.SERVICE_MONITOR, name, spec=spec)
