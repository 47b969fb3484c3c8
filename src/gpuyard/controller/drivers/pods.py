"""Manifests of the pod that runs NVIDIA's driver image, and of the check pod that only pulls it."""

import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec

from gpuyard.api import names
from gpuyard.api.driver import DRIVER, DRIVER_ROOT, DriverSpec
from gpuyard.controller.drivers.images import Images
from gpuyard.kube.objects import Meta
from gpuyard.model.subscription import SubscriptionFile

Manifest = dict[str, Any]

CHECK = f"{DRIVER}-check"
CONTAINER = "nvidia-driver-ctr"
GUARD = "guard"
# Annotations of the pods: the DriverSpec, a digest of the Images and subscription mounts, and the
# driver image as it was before any admission webhook rewrote it.
DRIVER_SPEC_ANNOTATION = f"{names.GROUP}/build"
IMAGES_ANNOTATION = f"{names.GROUP}/images"
DRIVER_IMAGE_ANNOTATION = f"{names.GROUP}/driver-image"
# Exit statuses of the init container GUARD.
HOST_DRIVER_STATUS = 86
NOUVEAU_STATUS = 87

_NAME_LENGTH = 253
_SHARED = "/mnt/shared-nvidia-driver-toolkit"
_READY = "/run/nvidia/validations/.driver-ctr-ready"
_DAEMONS = "/run/nvidia/validations/.driver-daemons-status"
_PRIVILEGED = {"privileged": True, "seLinuxOptions": {"level": "s0"}}

# The script of the init container. The driver image unloads any module that it finds, and the host
# may have loaded its own since the controller last looked. The state file, where the image keeps
# its digest, shows that a container loaded this boot's module. A killed pod's driver root stays
# mounted and would receive the new pod's firmware, so the script unmounts it.
#
# The image unloads neither nouveau nor the modules of GPUDirect Storage and GDRCopy. Those two
# stay if the image will keep the loaded module. rmmod refuses a module that is in use, and is
# called by its path because a busybox shell would run its own.
_GUARD = f"""
if [ ! -e /sys/module/nvidia/refcnt ]; then
    if [ -e /sys/module/nouveau/refcnt ]; then
        /sbin/rmmod nouveau || exit {NOUVEAU_STATUS}
    fi
    : >/run/nvidia/nvidia-driver.state
elif [ ! -e /run/nvidia/nvidia-driver.state ]; then
    exit {HOST_DRIVER_STATUS}
elif [ "$(cat /run/nvidia/nvidia-driver.state)" != "$DRIVER_CONFIG_DIGEST" ]; then
    for module in nvidia_fs gdrdrv; do
        if [ -e /sys/module/nvidia/holders/$module ]; then
            /sbin/rmmod $module || exit 1
        fi
    done
fi
rm -f {_READY} {_DAEMONS}
while umount -l {DRIVER_ROOT} 2>/dev/null; do :; done
"""
_PROBE = f"""
set -e
test -e /sys/module/nvidia/refcnt
test ! -e {_DAEMONS} || grep -qx Ready {_DAEMONS}
nvidia-smi
mkdir -p /run/nvidia/validations
touch {_READY}
"""
_BUILD_WITH_TOOLKIT = f"""
until [ -f {_SHARED}/dir_prepared ]; do sleep 2; done
exec {_SHARED}/ocp_dtk_entrypoint dtk-build-driver
"""

_DIRECTORY_OR_CREATE = "DirectoryOrCreate"
# By name: the path on the node, its type, and how the mount differs from a plain one at that path.
_HOST_PATHS: dict[str, tuple[str, str, Manifest]] = {
    "run-nvidia": ("/run/nvidia", _DIRECTORY_OR_CREATE, {"mountPropagation": "Bidirectional"}),
    "fabric-manager": ("/run/nvidia-fabricmanager", _DIRECTORY_OR_CREATE, {}),
    "topology": ("/run/nvidia-topologyd", _DIRECTORY_OR_CREATE, {}),
    "mellanox": (
        "/run/mellanox/drivers",
        _DIRECTORY_OR_CREATE,
        {"mountPropagation": "HostToContainer"},
    ),
    "firmware": (
        f"{DRIVER_ROOT}/lib/firmware",
        _DIRECTORY_OR_CREATE,
        {"mountPath": "/lib/firmware"},
    ),
    "os-release": ("/etc/os-release", "", {"mountPath": "/host-etc/os-release", "readOnly": True}),
    "var-log": ("/var/log", "", {}),
    "dev-log": ("/dev/log", "", {}),
    "devices": ("/sys/devices/system", "Directory", {}),
    # The image writes firmware_class/parameters/path in here.
    "modules": ("/sys/module", "Directory", {}),
}


def digest(value: object) -> str:
    """A short hash. Fields at their defaults are left out, so a new field changes no digest."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


def pod_name(role: str, node: str) -> str:
    """The only name for this role on this node, so that two such pods can never exist."""
    name = f"{role}.{node}"
    if len(name) <= _NAME_LENGTH:
        return name
    return f"{role}.{hashlib.sha256(node.encode()).hexdigest()}"


def driver_pod(
    node: Meta,
    driver_spec: DriverSpec,
    images: Images,
    subscription: Sequence[SubscriptionFile] = (),
) -> Manifest:
    """The manifest of the pod that loads the driver, as NVIDIA's image expects to be run."""
    variables = {
        "NODE_NAME": node.name,
        "KERNEL_MODULE_TYPE": images.flavour,
        # With the digest of the loaded module, the image leaves that module alone.
        "DRIVER_CONFIG_DIGEST": digest(driver_spec),
    }
    main = _privileged(CONTAINER, images.driver, ["nvidia-driver", "init"], *_HOST_PATHS)
    main["env"] = [
        *_environment(variables),
        {"name": "NODE_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}},
    ]
    main["startupProbe"] = {
        "exec": {"command": ["sh", "-c", _PROBE]},
        "periodSeconds": 2,
        "timeoutSeconds": 60,
        "failureThreshold": 1800,
    }
    main["lifecycle"] = {"preStop": {"exec": {"command": ["rm", "-f", _READY, _DAEMONS]}}}
    guard = _privileged(GUARD, images.driver, ["sh", "-c", _GUARD], "run-nvidia", "modules")
    guard["env"] = _environment(variables)
    spec: Manifest = {
        "hostPID": True,
        "initContainers": [guard],
        "containers": [main],
        "volumes": [
            {"name": name, "hostPath": {"path": path, "type": type}}
            for name, (path, type, _) in _HOST_PATHS.items()
        ],
    }
    for number, file in enumerate(subscription):
        name = f"subscription-{number}"
        source = {"path": file.host_path, "type": file.type}
        spec["volumes"].append({"name": name, "hostPath": source})
        main["volumeMounts"].append({"name": name, "mountPath": file.mount_path, "readOnly": True})
    if images.toolkit:
        command = ["bash", "-c", _BUILD_WITH_TOOLKIT]
        mounts = ("var-log", "mellanox", "os-release", "run-nvidia")
        toolkit = _privileged("openshift-driver-toolkit-ctr", images.toolkit, command, *mounts)
        toolkit["env"] = _environment(variables | {"RHCOS_VERSION": images.rhcos})
        main["command"] = ["ocp_dtk_entrypoint", "nv-ctr-run-with-dtk"]
        spec["containers"].append(toolkit)
        spec["volumes"].append({"name": "shared", "emptyDir": {}})
        for container in spec["containers"]:
            container["volumeMounts"].append({"name": "shared", "mountPath": _SHARED})
    pod = _pod(DRIVER, node, driver_spec, images, spec)
    if subscription:
        pod["metadata"]["annotations"][IMAGES_ANNOTATION] = digest((images, subscription))
    return pod


def check_pod(node: Meta, driver_spec: DriverSpec, images: Images) -> Manifest:
    """The manifest of a pod that succeeds once the node has pulled the images and run them."""
    containers = [
        _container(name, image, ["sh", "-c", "true"])
        for name, image in (("driver", images.driver), ("toolkit", images.toolkit))
        if image
    ]
    spec = {
        "containers": containers,
        "restartPolicy": "OnFailure",
        "terminationGracePeriodSeconds": 1,
    }
    return _pod(CHECK, node, driver_spec, images, spec)


def _pod(
    role: str, node: Meta, driver_spec: DriverSpec, images: Images, spec: Manifest
) -> Manifest:
    owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": pod_name(role, node.name),
            "namespace": names.NAMESPACE,
            "labels": {"app.kubernetes.io/name": role, "app.kubernetes.io/part-of": "gpuyard"},
            "annotations": {
                DRIVER_SPEC_ANNOTATION: msgspec.json.encode(driver_spec).decode(),
                IMAGES_ANNOTATION: digest(images),
                DRIVER_IMAGE_ANNOTATION: images.driver,
                "cluster-autoscaler.kubernetes.io/daemonset-pod": "true",
            },
            # The Node owns the pod, so that deleting any of gpuyard's objects leaves the driver
            # running. Karpenter also counts a node that has only such pods as empty.
            "ownerReferences": [owner | {"controller": True}],
        },
        "spec": {
            "nodeName": node.name,
            "serviceAccountName": DRIVER,
            "automountServiceAccountToken": False,
            "priorityClassName": "system-node-critical",
            "tolerations": [{"operator": "Exists"}],
            "imagePullSecrets": [{"name": name} for name in images.pull_secrets],
            **spec,
        },
    }


def _container(name: str, image: str, command: list[str]) -> Manifest:
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": command,
        "env": _environment({}),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _privileged(name: str, image: str, command: list[str], *volumes: str) -> Manifest:
    return _container(name, image, command) | {
        "securityContext": _PRIVILEGED,
        "volumeMounts": [
            {"name": each, "mountPath": _HOST_PATHS[each][0], **_HOST_PATHS[each][2]}
            for each in volumes
        ],
    }


def _environment(variables: dict[str, str]) -> list[Manifest]:
    # Where NVIDIA's runtime is the default, it would look for a driver that is not there yet.
    variables = variables | {"NVIDIA_VISIBLE_DEVICES": "void"}
    return [{"name": name, "value": value} for name, value in variables.items()]
