"""A large cluster's objects, with as much in them as kubelets, add-ons and people put there.

Each node has eight H100s. Of four nodes, two offer them whole, one has the layout all-balanced, and
one is cut on demand. Each has ten pods, and every fifth node one of those is still waiting.
"""

import json
import uuid
from functools import cache

import msgspec

from gpuyard.api import names
from gpuyard.api.gpunode import AppliedPolicy, GpuNodeStatus, HostStatus, LayoutStatus
from gpuyard.api.meta import condition, with_transition_times
from gpuyard.api.mig import MigConfig
from gpuyard.api.policy import PolicySpec
from gpuyard.kube import kinds
from gpuyard.model import catalog
from gpuyard.model.devices import advertised_devices
from gpuyard.model.hardware import Driver, Hardware
from gpuyard.model.report import driver_status, gpu_status
from gpuyard.planner.node.predict import desired_mig_config, hardware_after

PODS_PER_NODE = 10
LAYOUTS = ("all-disabled", "all-disabled", "all-balanced", "on-demand")
NAMESPACES = tuple(f"team-{n}" for n in range(20))
_DAEMONS = (names.AGENT, "network", "logs")
_MODEL = "h100-80gb"
_DRIVER = Driver("580.178.04", (13, 0), "/")


def policies():
    return [
        _object(kinds.GPU_POLICY, it, spec={"nodeSelector": {"use": it}, "mig": {"layout": it}})
        for it in dict.fromkeys(LAYOUTS)
    ]


def node(n):
    name, (_, offered) = _node_name(n), _model(_layout(n))
    labels = {
        **{f"{prefix}kubernetes.io/arch": "amd64" for prefix in ("", "beta.")},
        **{f"{prefix}kubernetes.io/os": "linux" for prefix in ("", "beta.")},
        "kubernetes.io/hostname": name,
        "node.kubernetes.io/instance-type": "p5.48xlarge",
        "topology.kubernetes.io/region": "us-east-1",
        "topology.kubernetes.io/zone": f"us-east-1{'abc'[n % 3]}",
        "use": _layout(n),
        names.LAYOUT_STATE_LABEL: "success",
        **offered.labels,
    }
    annotations = {
        "csi.volume.kubernetes.io/nodeid": json.dumps({"ebs.csi.aws.com": f"i-{n:017x}"}),
        "node.alpha.kubernetes.io/ttl": "0",
        "volumes.kubernetes.io/controller-managed-attach-detach": "true",
    }
    room = {"cpu": "192", "memory": f"{2097152000 + n}Ki", "pods": "110", "hugepages-2Mi": "0"}
    room |= {resource: str(count) for resource, count in offered.allocatable.items()}
    pressures = dict.fromkeys(("MemoryPressure", "DiskPressure", "PIDPressure"), "False")
    status = {
        "capacity": room,
        "allocatable": room | {"cpu": "191450m"},
        "conditions": [
            _condition(n, type, holds, reason=f"Kubelet{type}", message=f"kubelet reports {type}")
            | {"lastHeartbeatTime": _time(n)}
            for type, holds in (pressures | {"Ready": "True"}).items()
        ],
        "addresses": [{"type": "InternalIP", "address": _address(n)}],
        "nodeInfo": {
            **{key: _uid(key, n) for key in ("bootID", "machineID", "systemUUID")},
            "containerRuntimeVersion": "containerd://2.1.4",
            "kernelVersion": "6.8.0-60-generic",
            "kubeletVersion": "v1.34.3",
            "osImage": "Ubuntu 24.04.3 LTS",
        },
        "images": [
            {"names": [f"{_image(k)}@sha256:{k:064x}", _image(k)], "sizeBytes": 10**9 + k}
            for k in range(25)
        ],
    }
    spec = {"providerID": f"aws:///us-east-1a/i-{n:017x}"}
    return _object(
        kinds.NODE, name, labels=labels, annotations=annotations, spec=spec, status=status
    )


def gpu_node(n):
    layout, (hardware, offered) = _layout(n), _model(_layout(n))
    well = [
        condition(type, True, "Passed", f"There is nothing wrong with {type}.")
        for type in ("DriverReady", "Validated", "PolicyApplied", "Ready")
    ]
    status = GpuNodeStatus(
        conditions=with_transition_times(well, (), _time(n), 1),
        summary=f"8 x {hardware.cards[0].gpu.name}",
        gpus=tuple(gpu_status(card, "Ready", "Passed", "CUDA ran.") for card in hardware.cards),
        profiles={card.gpu.name: card.gpu.profiles for card in hardware.cards},
        driver=driver_status(_DRIVER),
        host=HostStatus(os_id="ubuntu", os_version="24.04", kernel="6.8.0-60-generic"),
        policy=AppliedPolicy(name=layout, generation=1),
        layout=LayoutStatus(name=layout, state="success", generation=1),
        resources=offered.allocatable,
        holders={
            _device(n, k).uuid: ("/".join(_pod_key(n, k)),)
            for k in range(len(_DAEMONS), PODS_PER_NODE)
            if not _waits(n, k)
        },
        injection="cdi",
        agent_version="1.0.0",
    )
    text = msgspec.json.encode(status).decode()
    for old in {each.uuid for each in offered.devices} | {c.gpu.uuid for c in hardware.cards}:
        text = text.replace(old, old[:4] + _uid(old, n))
    return _object(kinds.GPU_NODE, _node_name(n), status=json.loads(text))


def pod(n, k):
    """The `k`th of node `n`. A few hundred pods share an owner, and some were applied by hand."""
    namespace, name = _pod_key(n, k)
    app, daemon, at = name.rpartition("-")[0], k < len(_DAEMONS), n * PODS_PER_NODE + k
    resources = {"cpu": f"{1 + n // 50 % 8}", "memory": f"{8 + n // 50}Gi"}
    if not daemon:
        resources[_wish(n) if _waits(n, k) else _device(n, k).resource] = "1"
    main = {
        "name": "main",
        "image": _image(n // 50),
        "args": ["--config", f"/etc/{app}/config.yaml"],
        "env": [{"name": f"SETTING_{e}", "value": f"{app}-{e}"} for e in range(8)],
        "resources": {"requests": resources, "limits": resources},
    }
    sidecar = {"name": "proxy", "image": _image(0), "resources": {"requests": {"cpu": "100m"}}}
    gone = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}
    spec = {
        "containers": [main, sidecar],
        "restartPolicy": "Always",
        "tolerations": [
            {"key": names.GPU_RESOURCE, "operator": "Exists"},
            *({"key": f"node.kubernetes.io/{it}", **gone} for it in ("not-ready", "unreachable")),
        ],
    }
    if daemon:
        own = {"key": "metadata.name", "operator": "In", "values": [_node_name(n)]}
        required = {"nodeSelectorTerms": [{"matchFields": [own]}]}
        spec["affinity"] = {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}
        }
    network = [{"name": "default", "interface": "eth0", "ips": [_address(at)], "default": True}]
    annotations = {
        "prometheus.io/scrape": "true",
        "k8s.v1.cni.cncf.io/network-status": json.dumps(network, indent=4),
        "cni.projectcalico.org/containerID": _uid("sandbox", at).replace("-", "") * 2,
    }
    if k == PODS_PER_NODE - 2:
        applied = json.dumps({"metadata": {"name": name}, "spec": spec})
        annotations["kubectl.kubernetes.io/last-applied-configuration"] = applied
    labels = {"app.kubernetes.io/name": app, "team": namespace, "hash": _uid(app)[:8]}
    if k % 2:
        labels["statefulset.kubernetes.io/pod-name"] = name
    kind = "DaemonSet" if daemon else "StatefulSet" if k % 2 else "ReplicaSet"
    made = _object(kinds.POD, name, labels=labels, annotations=annotations, spec=spec)
    made["metadata"] |= {
        "namespace": namespace,
        "creationTimestamp": _time(at),
        "ownerReferences": [{"apiVersion": "apps/v1", "kind": kind, "name": app, "uid": _uid(app)}],
    }
    if _waits(n, k):
        unschedulable = _condition(at, "PodScheduled", "False", reason="Unschedulable")
        return made | {"status": {"phase": "Pending", "conditions": [unschedulable]}}
    spec["nodeName"] = _node_name(n)
    return made | {"status": _running(at, spec["containers"])}


def _running(at, containers):
    types = "PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"
    return {
        "phase": "Running",
        "podIP": _address(at),
        "startTime": _time(at),
        "conditions": [_condition(at + n, type, "True") for n, type in enumerate(types)],
        "containerStatuses": [
            {
                "name": each["name"],
                "image": each["image"],
                "imageID": f"{each['image']}@sha256:{0:064x}",
                "containerID": f"containerd://{at:064x}",
                "ready": True,
                "restartCount": 0,
                "state": {"running": {"startedAt": _time(at)}},
            }
            for each in containers
        ],
    }


@cache
def _model(layout):
    cards, spec = tuple(catalog.card(_MODEL, index) for index in range(8)), PolicySpec()
    cut = MigConfig(mig=True, slices={"1g.10gb": 1, "2g.20gb": 1})
    found = Hardware(cards=cards, driver=_DRIVER)
    wanted = desired_mig_config(found, spec, layout, {card.gpu.uuid: cut for card in cards})
    hardware = hardware_after(found, spec, wanted)
    return hardware, advertised_devices(hardware, spec)


def _object(kind, name, labels=None, annotations=None, **fields):
    metadata = {"name": name, "labels": labels or {}, "annotations": annotations or {}}
    return {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata, **fields}


def _pod_key(n, k):
    if k < len(_DAEMONS):
        return names.NAMESPACE if k == 0 else "kube-system", f"{_DAEMONS[k]}-{n:05}"
    return NAMESPACES[n // 50 % len(NAMESPACES)], f"model-{n // 50}-{k % 2}-{n % 50}{k}"


def _waits(n, k):
    return k == PODS_PER_NODE - 1 and n % 5 == 0


def _wish(n):
    return f"nvidia.com/mig-{('1g.20gb', '4g.40gb', '7g.80gb')[n % 3]}"


def _device(n, k):
    return _model(_layout(n))[1].devices[k - len(_DAEMONS)]


def _layout(n):
    return LAYOUTS[n % len(LAYOUTS)]


def _node_name(n):
    return f"ip-{_address(n).replace('.', '-')}.ec2.internal"


def _address(n):
    return f"10.{n >> 16}.{n >> 8 & 255}.{n & 255}"


def _image(n):
    return f"registry.example/research/inference-server-{n}:2026.12"


def _uid(*seed):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, repr(seed)))


def _time(n):
    return f"2026-01-{1 + n // 86400:02}T{n // 3600 % 24:02}:{n // 60 % 60:02}:{n % 60:02}Z"


def _condition(n, type, status, **more):
    return {"type": type, "status": status, "lastTransitionTime": _time(n), **more}
