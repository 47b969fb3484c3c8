"""How well a machine's GPUs reach each other."""

from msgspec import Struct


class Link(Struct, frozen=True):
    """The path between the cards at two PCI addresses."""

    ends: tuple[str, str]
    # NVML's scale: 0 on one board, 10 behind one switch, up to 50 across CPU sockets.
    pcie_distance: int
    nvlinks: int = 0

    @property
    def score(self) -> int:
        """Higher is better. One NVLink beats the best PCIe path."""
        return 60 - self.pcie_distance + 100 * self.nvlinks
