"""Reads an installation of NVIDIA's stack from a ClusterPolicy or from Helm values."""

from typing import Any, Literal

import msgspec

from gpuyard.api import names
from gpuyard.api.policy import DriverSettings, PolicySpec, Strategy
from gpuyard.config.document import Document
from gpuyard.model.policy import policy_errors
from gpuyard.nvidia import nvidia_driver, unsupported
from gpuyard.nvidia.device_plugin import Allocation, Flags
from gpuyard.nvidia.settings import Settings

Fallback = Literal["named", "single", "empty"]

_HOST = DriverSettings(source="host")
# The operator makes this ConfigMap itself, with the layouts that gpuyard has built in.
_DEFAULT_LAYOUTS_CONFIG_MAP = "default-mig-parted-config"


class ConfigMapReference(msgspec.Struct, frozen=True):
    """A ConfigMap that an installation uses: by `name`, or with its `data` in the Helm values."""

    settings: Settings | None = None
    name: str = ""
    data: Document | None = None


class Installation(msgspec.Struct, frozen=True):
    """The settings of NVIDIA's stack that affect policies.

    The defaults are those of the device plugin's chart, and apply if only configs are imported.
    """

    flags: Flags = Flags()
    strategy: Strategy | None = None  # If neither the flags nor a config give one.
    selector: dict[str, str] = {}
    driver: DriverSettings = DriverSettings()
    reads_nvidia_drivers: bool = True
    reboot: bool = False
    configs: ConfigMapReference = ConfigMapReference()
    default_config: str = ""
    fallbacks: tuple[Fallback, ...] = ("named", "single")
    layouts: ConfigMapReference = ConfigMapReference()


def plugin_chart(settings: Settings) -> Installation:
    """Reads the values of the device plugin's Helm chart."""
    config = settings.under("config")
    data = config.at("map") if config.take("map", of=dict[str, Any]) else None
    _check_enabled(settings)
    installation = Installation(
        flags=Flags(
            settings.take("migStrategy", of=Strategy),
            gdrcopy=settings.take("gdrcopyEnabled", of=bool),
            gds=settings.take("gdsEnabled", of=bool),
            mofed=settings.take("mofedEnabled", of=bool),
        ),
        strategy="none",
        selector=selector(settings),
        driver=_HOST,
        reads_nvidia_drivers=False,
        configs=ConfigMapReference(config, config.take("name", of=str, default=""), data),
        default_config=config.take("default", of=str, default=""),
        fallbacks=config.take(
            "fallbackStrategies", of=tuple[Fallback, ...], default=Installation().fallbacks
        ),
    )
    settings.report_rest(unsupported.PLUGIN_CHART)
    return installation


def operator(settings: Settings, *, chart: bool, has_nvidia_drivers: bool) -> Installation:
    """Reads the spec of a ClusterPolicy or, if `chart` is set, the operator's Helm values."""
    plugin, manager = settings.under("devicePlugin"), settings.under("migManager")
    strategy = settings.take("mig", "strategy", of=Strategy, default="single" if chart else None)
    driver, reads_nvidia_drivers = _driver(settings.under("driver"), chart, has_nvidia_drivers)
    _check_enabled(settings)
    _check_layouts(manager)
    # With GPUDirect Storage, the operator has the plugin pass on the InfiniBand nodes too.
    gds = settings.peek("gds", "enabled", of=bool) or None
    installation = Installation(
        flags=Flags(
            plugin.take_env("MIG_STRATEGY", of=Strategy) or strategy,
            plugin.take_env("SHARED_DEVICES_ALLOCATION_POLICY", of=Allocation),
            # Peeked and not taken, so that the warning about kernel modules is still given.
            gdrcopy=settings.peek("gdrcopy", "enabled", of=bool) or None,
            gds=gds,
            mofed=gds,
        ),
        strategy="single",
        driver=driver,
        reads_nvidia_drivers=reads_nvidia_drivers,
        reboot=manager.take_env("WITH_REBOOT") in ("1", "t", "T", "true", "True", "TRUE"),
        configs=_reference(plugin.under("config")),
        default_config=plugin.take("config", "default", of=str, default=""),
        fallbacks=("empty",),
        layouts=_reference(manager.under("config"), built_in=_DEFAULT_LAYOUTS_CONFIG_MAP),
    )
    settings.report_rest(unsupported.OPERATOR)
    return installation


def selector(settings: Settings) -> dict[str, str]:
    """Returns the `nodeSelector`, and reports an error if a GpuPolicy cannot have it."""
    found: dict[str, str] = settings.take("nodeSelector", of=dict[str, str], default={})
    for error in policy_errors(PolicySpec(node_selector=found)):
        settings.error(*error.path, why=error.message)
    return found


def _reference(config: Settings, built_in: str = "") -> ConfigMapReference:
    name = config.take("name", of=str, default="")
    if config.take("create", of=bool) and config.take("data", of=dict[str, Any]):
        return ConfigMapReference(config, name, config.at("data"))
    return ConfigMapReference(config, "" if name == built_in else name)


def _driver(
    settings: Settings, chart: bool, has_nvidia_drivers: bool
) -> tuple[DriverSettings, bool]:
    """Returns the driver of nodes that no NVIDIADriver selects, and if NVIDIADrivers apply."""
    if not settings.take("enabled", of=bool, default=True):
        settings.skip_all(why="the driver comes from the host.")
        return _HOST, False
    switch = ("nvidiaDriverCRD", "enabled") if chart else ("useNvidiaDriverCRD",)
    by_objects = settings.take(*switch, of=bool, default=False)
    makes_one = chart and settings.take("nvidiaDriverCRD", "deployDefaultCR", of=bool, default=True)
    if not by_objects or makes_one:
        return nvidia_driver.driver(settings, upgrades=chart), by_objects
    if not has_nvidia_drivers:
        why = "no NVIDIADriver was given. Add what `kubectl get nvidiadrivers -o yaml` prints."
        settings.warn(*switch, why=why)
    settings.skip_all(why="NVIDIADriver objects decide this.")
    return _HOST if has_nvidia_drivers else DriverSettings(), True


def _check_enabled(settings: Settings) -> None:
    if not settings.take("devicePlugin", "enabled", of=bool, default=True):
        why = "gpuyard advertises the GPUs of every node that no other device plugin serves."
        settings.warn("devicePlugin", "enabled", why=why)


def _check_layouts(manager: Settings) -> None:
    if not manager.take("enabled", of=bool, default=True):
        why = f"gpuyard always obeys the node label {names.LAYOUT_LABEL}. Remove any that is stale."
        manager.warn("enabled", why=why)
    # The operator only uses this default to label new nodes. As a policy's layout it would also
    # apply to nodes that were partitioned by hand, or that run no MIG manager.
    if layout := manager.take("config", "default", of=str):
        why = (
            f"cards with no {names.LAYOUT_LABEL} label stay as they are, so that no slice is "
            f"destroyed. To give them all this layout, set spec.mig.layout to {layout!r}."
        )
        manager.warn("config", "default", why=why)
