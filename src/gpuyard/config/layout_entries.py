"""Checks the entries of a MIG layout, in a GpuPolicy or in a mig-parted config."""

import re
from collections.abc import Iterator

from gpuyard.api.policy import LayoutEntry
from gpuyard.model import profiles

_FILTER = re.compile(r"0[xX][0-9A-Fa-f]{1,8}(:0[xX][0-9A-Fa-f]{1,8})?")


def entry_errors(entry: LayoutEntry) -> Iterator[tuple[str, str]]:
    """Yields each key for which mig-parted would refuse the entry, with the reason."""
    if entry.mig_enabled and entry.mig_devices is None:
        yield "mig-devices", "missing. Give counts by slice name, or {} for no slices."
    if not entry.mig_enabled and entry.mig_devices:
        yield "mig-devices", "slices need `mig-enabled: true`."
    for name in entry.mig_devices or {}:
        if not profiles.parse(name):
            yield (
                "mig-devices",
                f"{name!r} is not a MIG profile. Write it as 1g.10gb or 1g.10gb+me.",
            )
    filters = entry.device_filter
    for each in [filters] if isinstance(filters, str) else filters:
        if each and not _FILTER.fullmatch(each):
            yield "device-filter", f'{each!r} is not a PCI ID. Write it as "0x233010DE".'
