"""Discovers a machine's GPUs and driver, without changing anything."""

from collections.abc import Mapping
from pathlib import Path

from gpuyard.host.child import driver_environment
from gpuyard.host.driver import DriverFiles, find_driver, kernel_module
from gpuyard.host.driver_places import ROOTS
from gpuyard.host.features import secure_boot
from gpuyard.host.nvml.client import Nvml, NvmlError, NvmlTimeout
from gpuyard.host.pci import pci_devices
from gpuyard.host.root import Root
from gpuyard.model import problems
from gpuyard.model.hardware import Card, Driver, Hardware, PciDevice, Problem


class Scanner:
    """Scans the PCI bus, the driver's files and NVML to produce a `Hardware` value.

    One NVML child is kept between scans, for as long as the driver's files stay the same.
    """

    def __init__(
        self,
        root: Root,
        scratch: Path,
        driver_root: str | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.root = root
        self.files: DriverFiles | None = None
        self.nvml = Nvml({})
        self._scratch = scratch
        self._driver_root = driver_root
        self._environment = environment or {}

    def cards(self) -> list[PciDevice]:
        """Returns the NVIDIA GPUs on the PCI bus, without touching the driver."""
        return [device for device in pci_devices(self.root) if device.is_nvidia_gpu]

    async def scan(self, avoid: Mapping[str, Problem] | None = None) -> Hardware:
        """Returns the machine's current hardware.

        A card whose address is in `avoid` is not queried, and gets the problem given there.
        """
        found = self.cards()
        machine = self.root.read("/sys/class/dmi/id/product_name")
        module = kernel_module(self.root)
        try:
            self._use(find_driver(self.root.path, self._driver_root))
        except OSError as error:
            return Hardware(cards=tuple(map(Card, found))).failed(problems.not_prepared(error))
        searched = (
            (self._driver_root,)
            if self._driver_root
            else (*ROOTS, "the folders of /etc/ld.so.conf")
        )
        version = self.files.version if self.files else None
        problem = problems.driver_problem(
            found, module, version, searched, secure_boot=secure_boot(self.root)
        )
        if module and self.files and not problem:
            try:
                driver = Driver(*await self.nvml.versions(), root=self.files.root)
            except NvmlError as error:
                problem = problems.nvml_failed(str(error))
            else:
                cards = [await self._card(pci, module, avoid or {}) for pci in found]
                return Hardware(cards=tuple(cards), driver=driver, machine=machine)
        self.nvml.close()
        cards = [Card(pci, problem=problem) for pci in found]
        return Hardware(cards=tuple(cards), problem=problem, machine=machine)

    def driver_changed(self) -> bool:
        """Whether the files of the last scan are gone, as after an upgrade. Costs one `stat`."""
        library = self.files.libraries.get("libnvidia-ml.so.1") if self.files else None
        return library is not None and not (self.root / library).exists()

    def _use(self, files: DriverFiles | None) -> None:
        if files and files != self.files:
            self.nvml.close()
            self.nvml.environment = {
                **self._environment,
                **driver_environment(self.root, files, self._scratch),
            }
        self.files = files

    async def _card(
        self, pci: PciDevice, module: problems.KernelModule, avoid: Mapping[str, Problem]
    ) -> Card:
        if pci.driver != "nvidia":
            return Card(pci, problem=problems.not_in_driver(pci, module))
        if pci.address in avoid:
            return Card(pci, problem=avoid[pci.address])
        try:
            return Card(pci, await self.nvml.describe(pci.address))
        except NvmlError as error:
            if error.kind == "NotFound":
                return Card(pci, problem=problems.not_in_driver(pci, module))
            return Card(pci, problem=card_problem(pci.address, error))


def card_problem(address: str, error: NvmlError) -> Problem:
    """Converts an NVML error for the card at `address` into that card's problem."""
    if isinstance(error, NvmlTimeout):
        return problems.hung(address, error.seconds)
    if error.kind == "GpuIsLost":
        return problems.lost(address)
    return problems.unreadable(address, str(error))
