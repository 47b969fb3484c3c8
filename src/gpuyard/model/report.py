"""Hardware as a GpuNode reports it, and back, so that others can ask the model about a node."""

from msgspec.structs import replace

from gpuyard.api.gpunode import DriverStatus, GpuNodeStatus, GpuState, GpuStatus, MigMode
from gpuyard.model.hardware import (
    THREE_D_CONTROLLER,
    Card,
    Driver,
    Gpu,
    Hardware,
    PciDevice,
    Problem,
)
from gpuyard.model.report_checks import INVALID_REPORT, vetted

_PENDING: dict[bool, MigMode] = {False: "pending-on", True: "pending-off"}


def _mig_mode(gpu: Gpu) -> MigMode:
    if not gpu.mig_capable:
        return "unsupported"
    if gpu.mig_pending:
        return _PENDING[gpu.mig_enabled]
    return "on" if gpu.mig_enabled else "off"


def gpu_status(card: Card, state: GpuState, reason: str, message: str) -> GpuStatus:
    pci, gpu = card.pci, card.gpu
    status = GpuStatus(
        address=pci.address,
        state=state,
        reason=reason,
        message=message,
        numa_node=pci.numa_node,
        pci_id=f"{pci.vendor:04x}:{pci.device:04x}",
        pci_subsystem_id=f"{pci.subsystem_vendor:04x}:{pci.subsystem_device:04x}",
    )
    if not gpu:
        return status
    return replace(
        status,
        index=gpu.index,
        uuid=gpu.uuid,
        product=gpu.name,
        memory_mib=gpu.memory_mib,
        compute_capability=".".join(map(str, gpu.compute_capability)),
        mig=_mig_mode(gpu),
        instances=gpu.instances,
        withheld={uuid: problem.reason for uuid, problem in card.slice_problems.items()},
    )


def driver_status(driver: Driver) -> DriverStatus:
    cuda_version = ".".join(map(str, driver.cuda_version))
    return DriverStatus(version=driver.version, cuda_version=cuda_version, root=driver.root)


def hardware_of(status: GpuNodeStatus) -> Hardware:
    """Enough to plan and to work out an offer. It has no minor numbers or PCI classes."""
    driver = status.driver
    return Hardware(
        cards=tuple(_card(each, status) for each in vetted(status).gpus),
        driver=Driver(driver.version, _pair(driver.cuda_version), driver.root) if driver else None,
    )


def _card(each: GpuStatus, status: GpuNodeStatus) -> Card:
    vendor, device = _pair(each.pci_id, ":", 16)
    subsystem_vendor, subsystem_device = _pair(each.pci_subsystem_id, ":", 16)
    pci = PciDevice(
        address=each.address,
        vendor=vendor,
        device=device,
        device_class=THREE_D_CONTROLLER,
        subsystem_vendor=subsystem_vendor,
        subsystem_device=subsystem_device,
        numa_node=each.numa_node,
    )
    gpu = Gpu(
        uuid=each.uuid,
        index=each.index or 0,
        minor=0,
        name=each.product,
        memory_bytes=each.memory_mib * 2**20,
        compute_capability=_pair(each.compute_capability),
        mig_capable=each.mig != "unsupported",
        mig_enabled=each.mig in ("on", "pending-off"),
        mig_pending=each.mig in _PENDING.values(),
        profiles=status.profiles.get(each.product, ()),
        instances=each.instances,
    )
    problem = Problem(each.reason, each.message, transient=each.state == "Waiting")
    withheld = {uuid: Problem(reason, "") for uuid, reason in each.withheld.items()}
    described = each.uuid and each.reason != INVALID_REPORT
    return Card(
        pci, gpu if described else None, None if each.state == "Ready" else problem, withheld
    )


def _pair(text: str, separator: str = ".", base: int = 10) -> tuple[int, int]:
    first, _, second = text.partition(separator)
    try:
        return int(first, base), int(second, base)
    except ValueError:
        return 0, 0
