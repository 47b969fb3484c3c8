"""Chooses the container images that install a driver on a node."""

from collections.abc import Collection, Mapping

from msgspec import Struct

from gpuyard.api.driver import DriverSpec, is_pinned
from gpuyard.api.gpunode import GpuNodeStatus, GpuStatus, HostStatus
from gpuyard.errors import GpuyardError
from gpuyard.model.hardware import THREE_D_CONTROLLER, PciDevice
from gpuyard.model.problems import needed_flavour

NVIDIA_IMAGE = "nvcr.io/nvidia/driver"

_TAGGED_BY_MAJOR_VERSION = ("rhel", "rocky", "ol")


class NoDriverImage(GpuyardError):
    """No image can install the desired driver on this node."""


class Images(Struct, frozen=True, kw_only=True):
    """The images of one driver pod. `flavour` is the kind of kernel module: open or proprietary.

    On OpenShift, `toolkit` builds the module for the RHCOS version `rhcos`. The field names are
    part of a digest on running pods, so they must not change.
    """

    driver: str
    flavour: str
    toolkit: str = ""
    rhcos: str = ""
    pull_secrets: tuple[str, ...] = ()


def needs_toolkit(host: HostStatus) -> bool:
    """Whether the host is an OpenShift node, where the Driver Toolkit builds the module."""
    # From OpenShift 4.19, RHCOS calls itself rhel.
    return host.os_id in ("rhcos", "rhel") and bool(host.ostree_version)


def images_for(
    spec: DriverSpec,
    status: GpuNodeStatus,
    toolkits: Mapping[str, str],
    secrets: tuple[str, ...] = (),
    unpulled: Collection[str] = (),
) -> Images:
    """The images for this driver on this node. Raises NoDriverImage if there are none.

    `toolkits` has the Driver Toolkit's images by RHCOS version. A reference in `unpulled` is
    skipped if the driver has a fallback.
    """
    host = status.host
    if not (choices := references(spec, host)):
        raise NoDriverImage(
            "The node's /etc/os-release lacks ID or VERSION_ID, which name the driver's image.",
            "Give driver.image with a tag or a digest, or install a driver on the host.",
        )
    rhcos = host.ostree_version if needs_toolkit(host) and not spec.precompiled else ""
    if rhcos and rhcos not in toolkits:
        raise NoDriverImage(
            f"The ImageStream openshift/driver-toolkit has no tag for RHCOS {rhcos}.",
            "See `oc -n openshift get istag`; the tag comes with the OpenShift release.",
        )
    return Images(
        driver=choices[-1] if choices[0] in unpulled else choices[0],
        flavour=_flavour(spec, status.gpus),
        toolkit=toolkits[rhcos] if rhcos else "",
        rhcos=rhcos,
        pull_secrets=secrets,
    )


def references(spec: DriverSpec, host: HostStatus) -> tuple[str, ...]:
    """The driver image's reference, then any fallback. Empty if the host's OS is unknown."""
    image = spec.image or NVIDIA_IMAGE
    if is_pinned(image):
        return (image,)
    if not (host.os_id and host.os_version):
        return ()
    versions = [host.os_version]
    if host.os_id in _TAGGED_BY_MAJOR_VERSION and "." in host.os_version:
        versions.insert(0, host.os_version.partition(".")[0])
    kernel = f"{host.kernel}-" if spec.precompiled else ""
    return tuple(f"{image}:{spec.version}-{kernel}{host.os_id}{each}" for each in versions)


def _flavour(spec: DriverSpec, gpus: tuple[GpuStatus, ...]) -> str:
    needs = {flavour for gpu in gpus if gpu.pci_id and (flavour := needed_flavour(_card(gpu)))}
    if len(needs) != 1:
        return spec.kernel_module
    (needed,) = needs
    if spec.kernel_module not in ("auto", needed):
        raise NoDriverImage(
            f"This node has GPUs that only the {needed} kernel module supports.",
            f"Set driver.kernelModule to auto or {needed}.",
        )
    return needed


def _card(gpu: GpuStatus) -> PciDevice:
    vendor, device = (int(part, 16) for part in gpu.pci_id.split(":"))
    return PciDevice(
        address=gpu.address, vendor=vendor, device=device, device_class=THREE_D_CONTROLLER
    )
