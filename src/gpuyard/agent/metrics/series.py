"""Which series a node has, and the labels of each."""

from collections import Counter
from collections.abc import Container, Mapping

from msgspec import Struct

from gpuyard.agent.metrics.devices import Device, devices
from gpuyard.agent.metrics.families import DCGM, Page, labels
from gpuyard.agent.metrics.naming import Naming
from gpuyard.agent.metrics.view import Sample, View
from gpuyard.model.hardware import Card, Gpu
from gpuyard.model.health import classify

# dcgm-exporter repeats all of a MIG card's figures for each instance. We repeat only those that
# nobody adds up, so that the sum of a node's power is right.
_REPEATED = ("DEV_SM_CLOCK", "DEV_MEM_CLOCK", "DEV_GPU_TEMP", "DEV_MEMORY_TEMP")

# A card's UUID, the ID of a GPU instance or None, and a pod.
Holding = tuple[str, int | None, str]


def holding(gpu: Gpu, device: Device, pod: str) -> Holding:
    return gpu.uuid, device.instance.id if device.instance else None, pod


class Series(Struct, frozen=True):
    node_name: str
    view: View
    # By the card's UUID.
    samples: Mapping[str, Sample]
    idle_since: Mapping[Holding, float]
    # The UUIDs of cards that have had an Xid lately.
    fresh_xids: Container[str]
    # Whether the scrape may learn the names of namespaces, pods and containers.
    authorized: bool

    def render(self) -> bytes:
        page, view, hardware = Page(), self.view, self.view.hardware
        node = labels(Hostname=self.node_name, hostname=self.node_name)
        if hardware and hardware.cards:
            page.add("gpuyard_driver_ready", node, hardware.driver is not None)
        page.add("gpuyard_pod_names_known", node, view.holders is not None)
        page.add("gpuyard_scrape_authorized", node, self.authorized)
        naming = Naming(view.pod_uids, authorized=self.authorized)
        if view.layout:
            which = labels(layout=view.layout.name, state=view.layout.state)
            page.add("gpuyard_layout_info", node + which, 1)
        for step, (count, seconds) in view.timings.items():
            page.add("gpuyard_agent_step_seconds", node + labels(step=step), seconds, "_sum")
            page.add("gpuyard_agent_step_seconds", node + labels(step=step), count, "_count")
        for card in hardware.cards if hardware else ():
            seat = node + labels(pci_bus_id=card.pci.address.upper().zfill(16))
            if card.gpu:
                self._card(page, naming, seat, card, card.gpu)
            elif hardware and hardware.driver and not card.pci.passed_through:
                page.add("gpuyard_gpu_healthy", seat, 0)
        return bytes(page)

    def _card(self, page: Page, naming: Naming, seat: str, card: Card, gpu: Gpu) -> None:
        view, sample = self.view, self.samples.get(gpu.uuid)
        driver = view.hardware.driver if view.hardware else None
        ours = seat + labels(gpu=gpu.index, UUID=gpu.uuid)
        theirs = ours + labels(
            device=f"nvidia{gpu.index}",
            modelName=gpu.name,
            DCGM_FI_DRIVER_VERSION=driver.version if driver else "",
        )
        parts = list(devices(gpu, sample, view))
        values = sample.reading.card if sample else {}
        for device in parts:
            place = _place(device)
            _pods(page, naming, ours + place, device)
            for pod in {holder.pod for holder in device.holders}:
                since = self.idle_since.get(holding(gpu, device, pod))
                if since and (who := naming.pod(pod)):
                    page.add("gpuyard_pod_idle_since_timestamp_seconds", ours + place + who, since)
            if device.instance:
                repeated = {name: values[name] for name in _REPEATED if name in values}
                _dcgm(page, theirs + place + naming.owner(device.owner), repeated | device.values)
        if gpu.instances:
            theirs += naming.owner(None)
            values = {name: value for name, value in values.items() if name not in _REPEATED}
        else:
            theirs += naming.owner(parts[0].owner)
        _dcgm(page, theirs, values)
        if sample:
            page.add("gpuyard_sample_timestamp_seconds", ours, sample.unix_time)
        if driver and gpu.mig_enabled:
            page.add("gpuyard_mig_slices", ours, sum(len(each.slices) for each in gpu.instances))
        if driver:
            self._health(page, ours, theirs, gpu.uuid, view.healthy.get(gpu.uuid, not card.problem))

    def _health(self, page: Page, ours: str, theirs: str, uuid: str, healthy: bool) -> None:
        page.add("gpuyard_gpu_healthy", ours, healthy)
        for (card, code), count in self.view.xids.items():
            if card == uuid:
                which = labels(xid=code, kind=classify(code).kind)
                page.add("gpuyard_xid_errors_total", ours + which, count)
        last = self.view.last_xid.get(uuid, 0) if uuid in self.fresh_xids or not healthy else 0
        error = labels(err_code=last, err_msg=classify(last).name if last else "No Error")
        page.add(DCGM + "DEV_XID_ERRORS", theirs + error, last)


def _dcgm(page: Page, where: str, values: Mapping[str, float]) -> None:
    for name, value in values.items():
        page.add(DCGM + name, where, value)


def _pods(page: Page, naming: Naming, where: str, device: Device) -> None:
    units = Counter(
        who + naming.container(each) + labels(resource=each.resource)
        for each in device.holders
        if (who := naming.pod(each.pod))
    )
    for holder, count in units.items():
        page.add("gpuyard_pod_devices", where + holder, count)
    for pod, used in (dict.fromkeys(device.absent_pods, 0) | (device.memory or {})).items():
        if used is not None and (who := naming.pod(pod)):
            page.add("gpuyard_pod_memory_bytes", where + who, used)


def _place(device: Device) -> str:
    instance = device.instance
    return labels(GPU_I_PROFILE=instance.profile, GPU_I_ID=instance.id) if instance else ""
