"""Finds pods that ask the NVIDIA Container Toolkit for devices that their policy withholds."""

from collections.abc import Iterable, Iterator

from gpuyard.api.extra_devices import ExtraDevices
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.objects import GpuNode, GpuPolicy
from gpuyard.kube.pod_detail import PodDetail

# The toolkit's variables, and the field of `extraDevices` that takes the place of each.
_SWITCHES = {
    "NVIDIA_GDRCOPY": "gdrcopy",
    "NVIDIA_GDS": "gds",
    "NVIDIA_MOFED": "infiniband",
    "NVIDIA_NVSWITCH": "nvswitch",
}
_IMEX_CHANNELS = "NVIDIA_IMEX_CHANNELS"


async def warnings(client: Client, node: GpuNode) -> list[str]:
    """Returns a warning for each pod whose successors would lack devices after a migration."""
    here = f"spec.nodeName={node.metadata.name},status.phase!=Succeeded,status.phase!=Failed"
    pods = await client.list(kinds.POD, PodDetail, fields=here)
    granted = ExtraDevices()
    if node.status.policy:
        for policy in await client.list(kinds.GPU_POLICY, GpuPolicy):
            if policy.metadata.name == node.status.policy.name:
                granted = policy.read().spec.extra_devices
    return [
        f"{pod} sets {variable}, which gpuyard does not read, so its successors will lack those "
        f"devices. Set `{setting}` under `extraDevices` in the node's GpuPolicy."
        for pod, variable, setting in ungranted(pods, granted)
    ]


def ungranted(pods: Iterable[PodDetail], granted: ExtraDevices) -> Iterator[tuple[str, str, str]]:
    """Yields a GPU pod's name, a toolkit variable that it sets, and the missing policy setting."""
    for pod in (each for each in pods if each.asks_for_gpus):
        variables = {(v.name, v.value) for each in pod.spec.containers for v in each.env}
        for name, value in sorted(variables):
            if name in _SWITCHES and value == "enabled" and not getattr(granted, _SWITCHES[name]):
                yield pod.key, name, f"{_SWITCHES[name]}: true"
            elif name == _IMEX_CHANNELS:
                channels = {int(each) for each in value.split(",") if each.strip().isdecimal()}
                if not channels <= set(granted.imex_channels):
                    yield pod.key, name, f"imexChannels: {sorted(channels)}"
