"""Classifies the documents given to `gpuyard import` by the kind of NVIDIA file that each is."""

import re
from collections.abc import Iterable
from pathlib import PurePath

import msgspec
from msgspec.structs import replace

from gpuyard.config.document import Document
from gpuyard.errors import GpuyardError
from gpuyard.nvidia.settings import ImportReport

WHAT_IS_READ = (
    "import reads a ClusterPolicy, NVIDIADrivers, Helm values of the GPU Operator or the device "
    "plugin, and device-plugin or mig-parted configs."
)

# Keys by which the two charts' values differ. Both have devicePlugin, gfd, nfd and cdi.
_OPERATOR_KEYS = re.compile(
    r"operator|driver|toolkit|mig|migManager|dcgm|dcgmExporter|daemonsets|validator|hostPaths"
    r"|platform|psa|psp|gds|gdrcopy|sandboxWorkloads|node-feature-discovery|nodeStatusExporter"
    r"|devicePlugin\.(?!enabled).*|cdi\.(enabled|default)"
)
_PLUGIN_KEYS = re.compile(
    r"config\.(name|map|default|fallbackStrategies)|migStrategy|compatWithCPUManager|mps"
    r"|failOnInitError|device(List|ID|Discovery)Strategy|nvidia(Driver|Dev)Root"
    r"|(gds|mofed|gdrcopy)Enabled|allowDefaultNamespace"
)
_SHARED_KEYS = {"devicePlugin", "gfd", "nfd", "cdi"}
_POD_KEYS = {"affinity", "image", "nodeSelector", "runtimeClassName", "tolerations"}
_CONFIG_TEXT = re.compile(r"""\b(flags|sharing|imex)["']?\s*:|\A\s*version:\s*v1\s*\Z""")


class ConfigFiles(msgspec.Struct, frozen=True):
    """The files of one ConfigMap, by key. Files that were given bare have no `name`."""

    source: Document
    name: str
    files: dict[str, Document]


class Inputs(msgspec.Struct):
    """The documents of one import, grouped by kind."""

    cluster_policies: list[Document] = []
    operator_values: list[Document] = []
    plugin_values: list[Document] = []
    nvidia_drivers: list[Document] = []
    configs: list[ConfigFiles] = []
    layouts: list[ConfigFiles] = []


def classify(documents: Iterable[Document], report: ImportReport) -> Inputs:
    """Groups the documents by kind, and warns of each that is of no known kind."""
    found = Inputs()
    bare: dict[str, Document] = {}
    for each in documents:
        match each.at("kind").value, isinstance(each.value, dict) and _bare_kind(each):
            case "ClusterPolicy", _ if each.at("apiVersion").raw.startswith("nvidia.com/"):
                found.cluster_policies.append(each)
            case "NVIDIADriver", _:
                found.nvidia_drivers.append(each)
            case "ConfigMap", _:
                _classify_config_map(each, found, report)
            case None, "layouts":
                found.layouts.append(ConfigFiles(each, "", {"config.yaml": each}))
            case None, "config":
                if bare.setdefault(PurePath(each.file).stem, each) is not each:
                    message = f"{each.place}: another config has the same file name."
                    raise GpuyardError(message, "Give each a file named as its ConfigMap key.")
            case None, "operator":
                found.operator_values.append(each)
            case None, "plugin":
                found.plugin_values.append(each)
            case _:
                report.warn(each, f"left out: {WHAT_IS_READ}")
    if bare:
        found.configs.append(ConfigFiles(next(iter(bare.values())), "", bare))
    return found


def merge_values(lower: Document, upper: Document) -> Document:
    """Merges two files of Helm values, as `helm -f lower -f upper` does."""
    if not (isinstance(lower.value, dict) and isinstance(upper.value, dict)):
        return upper
    children = lower.children | {k: merge_values(lower.at(k), v) for k, v in upper.children.items()}
    return replace(upper, value={k: each.value for k, each in children.items()}, children=children)


def _bare_kind(document: Document) -> str:
    """Recognizes a document that has no `kind` by its keys. Returns "" if it is unknown."""
    top = document.children.keys()
    keys = [*map(str, top), *(f"{a}.{b}" for a in top for b in document.at(a).children)]
    if "mig-configs" in top:
        return "layouts"
    if top & {"flags", "sharing", "imex"} or top == {"version"}:
        return "config"
    if any(map(_OPERATOR_KEYS.fullmatch, keys)):
        return "operator"
    if any(map(_PLUGIN_KEYS.fullmatch, keys)) or (top & _SHARED_KEYS and top & _POD_KEYS):
        return "plugin"
    if top & _SHARED_KEYS:
        raise GpuyardError(
            f"{document.place}: these could be the values of the operator or of the plugin.",
            "Add `mig: {strategy: single}` to the former, or `migStrategy: none` to the latter.",
        )
    return ""


def _classify_config_map(document: Document, found: Inputs, report: ImportReport) -> None:
    files = {str(key): each for key, each in document.at("data").children.items()}
    config_map = ConfigFiles(document, document.at("metadata", "name").raw or "unnamed", files)
    if any("mig-configs" in each.raw for each in files.values()):
        found.layouts.append(config_map)
    elif any(_CONFIG_TEXT.search(each.raw) for each in files.values()):
        found.configs.append(config_map)
    else:
        report.warn(document, "left out: it holds no device-plugin or mig-parted config.")
