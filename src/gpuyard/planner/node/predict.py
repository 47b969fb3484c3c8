"""Predicts the MIG config and the devices that a policy would give a node."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from gpuyard.api.mig import MigConfig
from gpuyard.api.policy import ON_DEMAND, PolicySpec
from gpuyard.errors import GpuyardError
from gpuyard.model.devices import NodeDevices, advertised_devices
from gpuyard.model.hardware import Card, Hardware
from gpuyard.model.layouts import LayoutError, resolve
from gpuyard.model.physical_devices import (
    advertised_physical_devices,
    all_physical_devices,
    is_named,
)
from gpuyard.model.policy import layout_name
from gpuyard.planner.mig.changes import after, plan

# Kubelet's pod-resources replies grow with this, and its clients stop reading at 4 MiB.
MAX_DEVICES = 10_000


def predict_devices(
    hardware: Hardware,
    spec: PolicySpec,
    labels: Mapping[str, str],
    on_demand: Mapping[str, MigConfig] | None = None,
) -> NodeDevices:
    """Returns the devices once the layout is in place. Raises GpuyardError if it is refused."""
    configs = desired_mig_config(hardware, spec, layout_name(spec, labels), on_demand or {})
    return advertised_devices(hardware_after(hardware, spec, configs), spec)


def partitions_on_demand(spec: PolicySpec, layout: str) -> bool:
    """Returns whether the node is partitioned on demand.

    That needs the strategy mixed, the only one under which a pod names the slice that it wants.
    """
    return layout == ON_DEMAND and spec.mig.strategy == "mixed"


def desired_mig_config(
    hardware: Hardware, spec: PolicySpec, layout: str, on_demand: Mapping[str, MigConfig]
) -> dict[str, MigConfig]:
    """Returns a config by PCI address for each card that `layout` covers. Raises LayoutError."""
    gpus = {card.pci.address: card.gpu for card in hardware.cards if card.gpu}
    excluded = {address for address, gpu in gpus.items() if is_named(gpu, spec.exclude)}
    if not layout or not gpus.keys() - excluded:
        return {}
    if partitions_on_demand(spec, layout):
        configs = {at: on_demand[gpu.uuid] for at, gpu in gpus.items() if gpu.uuid in on_demand}
    elif layout == ON_DEMAND:
        raise LayoutError(
            f"The layout {ON_DEMAND} needs the strategy mixed, and this is {spec.mig.strategy}.",
            "Set mig.strategy to mixed, or choose a fixed layout.",
        )
    else:
        cards = [replace(c, gpu=None) if c.pci.address in excluded else c for c in hardware.cards]
        configs = resolve(layout, spec.mig.layouts, cards)
    return {address: each for address, each in configs.items() if address not in excluded}


def hardware_after(
    hardware: Hardware, spec: PolicySpec, configs: Mapping[str, MigConfig]
) -> Hardware:
    """Returns the partitioned hardware. Raises GpuyardError if `spec` cannot advertise that."""

    def partitioned(card: Card) -> Card:
        if not (card.gpu and card.pci.address in configs):
            return card
        return replace(card, gpu=after(card.gpu, plan(card.gpu, configs[card.pci.address])))

    result = replace(hardware, cards=tuple(map(partitioned, hardware.cards)))
    if spec.mig.strategy == "single":
        _check_one_shape(result, spec)
    count = sum(
        unit.sharing.replicas if unit.sharing else 1
        for unit in advertised_physical_devices(result, spec)
    )
    if count > MAX_DEVICES:
        raise GpuyardError(
            f"The node would have {count} devices, and the limit is {MAX_DEVICES}.",
            "Use fewer replicas.",
        )
    return result


def _check_one_shape(hardware: Hardware, spec: PolicySpec) -> None:
    shapes = Counter(
        unit.shape or "whole GPU"
        for unit in all_physical_devices(hardware)
        if not is_named(unit.gpu, spec.exclude)
    )
    if len(shapes) > 1:
        listed = ", ".join(f"{count} x {shape}" for shape, count in sorted(shapes.items()))
        raise GpuyardError(
            f"The strategy single needs devices of one shape, and the node would have {listed}.",
            "Use the strategy mixed, choose a layout of one profile, or exclude the odd GPUs.",
        )
