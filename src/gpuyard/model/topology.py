"""The PCIe and NVLink connections between a machine's GPUs."""

from msgspec import Struct


class Link(Struct, frozen=True):
    """The connection between the GPUs at two PCI addresses."""

    ends: tuple[str, str]
    # NVML's scale: 0 on one board, 10 behind one switch, up to 50 across CPU sockets.
    pcie_distance: int
    nvlinks: int = 0

    @property
    def score(self) -> int:
        """How fast the connection is. Higher is better, and one NVLink beats any PCIe path."""
        return 60 - self.pcie_distance + 100 * self.nvlinks
