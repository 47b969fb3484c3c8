"""Policies from the configuration of NVIDIA's stack.

The stack chooses a node's driver and its plugin's config apart, while a policy wins whole. So
there is a policy for each pair of the two.
"""

import re
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import count
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gpuyard.api.policy import DriverSettings, Mig, PolicySpec
from gpuyard.config.files import Document, embedded
from gpuyard.config.validate import FileDiagnostic, InvalidFileError
from gpuyard.errors import GpuyardError
from gpuyard.nvidia import (
    device_plugin,
    helm_values,
    inputs,
    mig_parted,
    nvidia_driver,
    unsupported,
)
from gpuyard.nvidia.device_plugin import Config
from gpuyard.nvidia.helm_values import Reference, Stack
from gpuyard.nvidia.inputs import Files, Inputs
from gpuyard.nvidia.settings import ImportReport, Settings

CONFIG_LABEL = "nvidia.com/device-plugin.config"

_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")
_CONFIG_PRIORITY = 10
_DRIVER_PRIORITY = 20


class Imported(msgspec.Struct, frozen=True):
    """`warnings` may change what workloads get. `needless` settings have no use under gpuyard."""

    policies: dict[str, PolicySpec]
    warnings: list[FileDiagnostic]
    needless: list[FileDiagnostic]


class _Driver(NamedTuple):
    name: str
    selector: dict[str, str]
    settings: DriverSettings


def translate(documents: Iterable[Document]) -> Imported:
    """Raises InvalidFileError for values that NVIDIA's stack or a policy cannot take."""
    ledger = ImportReport()
    found = inputs.sort(documents, ledger)
    if found == Inputs():
        places = ", ".join(
            f"{each.place} ({each.key or 'no kind'})" for each in ledger.warnings[:5]
        )
        raise GpuyardError(
            f"There is nothing to import in {places}.", f"gpuyard {inputs.WHAT_IS_READ}"
        )
    stack = _stack(found, ledger)
    layouts = _layouts(_choose(stack.layouts, found.layouts, ledger), stack, ledger)
    configs = _configs(_choose(stack.configs, found.configs, ledger), stack, ledger)
    policies: dict[str, PolicySpec] = {}
    for driver in _drivers(found.nvidia_drivers, stack, ledger):
        for key, config in configs.items():
            mig = Mig(layouts=layouts, reboot=stack.reboot)
            policies[_free_name(policies, driver.name, key)] = PolicySpec(
                node_selector=stack.selector
                | driver.selector
                | ({CONFIG_LABEL: key} if key else {}),
                priority=_CONFIG_PRIORITY * bool(key) + _DRIVER_PRIORITY * bool(driver.selector),
                driver=driver.settings,
                mig=replace(mig, strategy=config.strategy or stack.strategy or mig.strategy),
                sharing=config.sharing,
                extra_devices=config.extra_devices,
            )
    if ledger.mistakes:
        raise InvalidFileError(ledger.mistakes)
    return Imported(policies, sorted(set(ledger.warnings)), sorted(set(ledger.needless)))


def _stack(found: Inputs, ledger: ImportReport) -> Stack:
    charts = [each for each in (found.operator_values, found.plugin_values) if each]
    given = [*found.cluster_policies, *(reduce(inputs.layered, each) for each in charts)]
    if len(given) > 1:
        raise GpuyardError(
            f"{given[0].place} and {given[1].place} each describe a whole installation.",
            "Give one of them, with the ConfigMaps that it names.",
        )
    if found.plugin_values:
        return helm_values.plugin_chart(Settings(given[0], ledger))
    if given:
        chart = bool(found.operator_values)
        settings = Settings(given[0], ledger) if chart else _spec(given[0], ledger)
        return helm_values.operator(
            settings, chart=chart, has_nvidia_drivers=bool(found.nvidia_drivers)
        )
    if found.nvidia_drivers:
        return Stack(strategy="single", driver=DriverSettings(source="host"), fallbacks=("empty",))
    return Stack(strategy="none" if found.configs else None)


def _spec(document: Document, ledger: ImportReport) -> Settings:
    whole = Settings(document, ledger)
    for key in document.children:
        if key not in ("apiVersion", "kind", "metadata", "spec", "status"):
            whole.warn(key, why="left out: settings belong under spec.")
    return whole.under("spec")


def _choose(reference: Reference, given: list[Files], ledger: ImportReport) -> Files | None:
    """The ConfigMap that the stack uses. Files that stand alone can stand in for it."""
    if reference.data:
        files = {str(key): each for key, each in reference.data.children.items()}
        fitting = [Files(reference.data, reference.name or "values", files)]
    elif reference.name:
        fitting = [each for each in given if each.name == reference.name]
        fitting = fitting or [each for each in given if not each.name]
    else:
        fitting = given
    if len(fitting) > 1 and (reference.name or not reference.settings):
        raise GpuyardError(
            f"{fitting[0].source.place} and {fitting[1].source.place} are the same kind of config.",
            "Give only one, or add the ClusterPolicy or Helm values that name the one in use.",
        )
    chosen = fitting[0] if len(fitting) == 1 else None
    for each in given:
        if each is not chosen:
            ledger.warn(each.source, "left out: it is not the config that the installation names.")
    if reference.settings and reference.name and not chosen:
        why = "this ConfigMap was not given, so the policies lack all that it holds. Add what "
        command = (
            f"kubectl get configmap -A --field-selector metadata.name={reference.name} -o yaml"
        )
        reference.settings.warn("name", why=f"{why}`{command}` prints.")
    if reference.settings and chosen and not (reference.name or reference.data):
        ledger.warn(chosen.source, "imported, although the installation does not name it.")
    return chosen


def _layouts(chosen: Files | None, stack: Stack, ledger: ImportReport) -> mig_parted.Layouts:
    if not chosen:
        return {}
    # The MIG manager reads config.yaml alone.
    key = next((k for k in ("config.yaml", *chosen.files) if k in chosen.files), "")
    for other in chosen.files.keys() - {key}:
        ledger.warn(
            chosen.files[other], f"{other!r} is left out: the layouts are those of {key!r}."
        )
    if not stack.strategy:
        why = "it names no MIG strategy, so the policy has mixed. The operator's default is single."
        ledger.warn(chosen.source, why)
    try:
        return mig_parted.layouts(embedded(chosen.files[key]))
    except InvalidFileError as error:
        ledger.mistakes += error.remarks
        return {}


def _configs(chosen: Files | None, stack: Stack, ledger: ImportReport) -> dict[str, Config]:
    """By the label's value, with "" for nodes that have no label."""
    empty = Config(stack.flags.strategy, extra_devices=stack.flags.extra_devices())
    if not chosen:
        return {"": empty}
    configs = {
        key: device_plugin.config(Settings(embedded(each), ledger), stack.flags)
        for key, each in chosen.files.items()
    }
    if not chosen.name and len(configs) == 1:
        return {"": configs.popitem()[1]}
    default = configs.get(_default_key(chosen, stack, ledger), empty)
    for key in [key for key in configs if not _LABEL_VALUE.fullmatch(key)]:
        ledger.warn(chosen.files[key], f"no policy selects {key!r}: no label can have that value.")
        del configs[key]
    return {"": default, **configs}


def _default_key(chosen: Files, stack: Stack, ledger: ImportReport) -> str:
    if stack.default_config and stack.configs.settings:
        if stack.default_config not in chosen.files:
            stack.configs.settings.refuse("default", why=f"give one of {', '.join(chosen.files)}.")
        return stack.default_config
    for fallback in stack.fallbacks:
        if fallback == "empty":
            return ""
        key = "default" if fallback == "named" else next(iter(chosen.files))
        if key in chosen.files and (fallback == "named" or len(chosen.files) == 1):
            if not stack.configs.settings:
                why = (
                    f"{key!r} is taken for nodes with no {CONFIG_LABEL} label too, as the plugin's "
                )
                ledger.warn(
                    chosen.source, why + "chart does. The operator would not, unless told to."
                )
            return key
    ledger.warn(
        chosen.source, f"with no default, nodes with no {CONFIG_LABEL} label share nothing."
    )
    return ""


def _drivers(documents: list[Document], stack: Stack, ledger: ImportReport) -> Iterator[_Driver]:
    """The one for all other nodes comes first."""
    everywhere: list[DriverSettings] = []
    selective: list[_Driver] = []
    for each in documents:
        spec = _spec(each, ledger)
        if not stack.reads_nvidia_drivers:
            ledger.warn(each, "left out: the installation is not set to use NVIDIADriver objects.")
        elif spec.take("driverType", of=str, default="gpu") != "gpu":
            ledger.warn(each, "left out: gpuyard does not set up vGPU.")
        else:
            spec.take("default", of=bool)
            settings = nvidia_driver.driver(spec, upgrades=True)
            if selector := helm_values.selector(spec):
                selective.append(_Driver(each.at("metadata", "name").written, selector, settings))
            elif everywhere:
                spec.refuse("nodeSelector", why="another NVIDIADriver is for all nodes. Keep one.")
            else:
                everywhere.append(settings)
            spec.close(unsupported.DRIVER)
    yield _Driver("", {}, everywhere[0] if everywhere else stack.driver)
    yield from selective


def _free_name(taken: Iterable[str], *parts: str) -> str:
    name = "-".join(re.findall("[a-z0-9]+", " ".join(["imported", *parts]).lower()[:200]))
    numbered = (f"{name}-{number}" if number > 1 else name for number in count(1))
    return next(each for each in numbered if each not in taken)
