"""Keeps NVIDIA's libraries in a container from showing the node's other GPUs.

The device cgroup already denies access to those GPUs. This only keeps them from being listed.
"""

import ctypes
import json
import os
import re

from gpuyard.hook.container_root import ContainerRoot

_APPLICATION_PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
_PARAMETERS = "/proc/driver/nvidia/params"
_PARAMETERS_COPY = "/etc/nvidia/gpuyard-driver-params"
_GPU_NODE = re.compile(r"/dev/nvidia(\d+)")
_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_REMOUNT, _MS_BIND = 1, 2, 4, 32, 4096


def limit_graphics(root: ContainerRoot, device_paths: list[str]) -> None:
    """Write the application profile under which EGL and Vulkan list only the container's GPUs."""
    minors = {int(match[1]) for path in device_paths if (match := _GPU_NODE.fullmatch(path))}
    settings = ["EGLVisibleDGPUDevices", sum(1 << minor for minor in minors)]
    profile = {"rules": [{"pattern": [], "profile": settings}]}
    if minors:
        root.write(_APPLICATION_PROFILE, json.dumps(profile).encode())


def forbid_making_device_nodes(root: ContainerRoot) -> None:
    """Mask the kernel module's parameters, which tell the libraries to make every GPU's node."""
    parameters = root.directory
    try:
        for name in _PARAMETERS.split("/")[1:-1]:
            parameters = parameters.child(name)
        with open(_PARAMETERS, "rb") as file:
            real = file.read()
    except FileNotFoundError:
        return
    masked = real.replace(b"ModifyDeviceFiles: 1\n", b"ModifyDeviceFiles: 0\n")
    if masked == real:
        return
    root.write(_PARAMETERS_COPY, masked)
    copy, target = root.find(_PARAMETERS_COPY), parameters.child("params")
    _mount(copy.path, target.path, _MS_BIND)
    mounted = parameters.child("params")
    _mount("", mounted.path, _MS_BIND | _MS_REMOUNT | _MS_RDONLY | _MS_NOSUID | _MS_NODEV)


def _mount(source: str, target: str, flags: int) -> None:
    mount = ctypes.CDLL(None, use_errno=True).mount
    if mount(source.encode(), target.encode(), None, ctypes.c_ulong(flags), None):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), _PARAMETERS)
