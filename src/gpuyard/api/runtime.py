"""The part of a GpuNode's status that describes the node's container runtime."""

from typing import Annotated, Literal

from gpuyard.api.meta import Model, doc

CdiState = Literal["on", "off", "awaiting-restart", "unsupported", "unknown"]
# The NVIDIA Container Toolkit's setting under which any image can ask for GPUs by a variable.
OBEYS_VARIABLE = "accept-nvidia-visible-devices-envvar-when-unprivileged"


class RuntimeStatus(Model, frozen=True, kw_only=True):
    """The container runtime that serves the node's pods, as its own config describes it."""

    name: Annotated[str, doc("Such as `containerd` or `cri-o`.")] = ""
    config_file: Annotated[str, doc("The config file with the last word on pods.")] = ""
    config_table: Annotated[str, doc("The TOML table in that file with the CDI settings.")] = ""
    cdi: Annotated[CdiState, doc("Whether the running process reads /run/cdi.")] = "unknown"
    cdi_spec_dirs: Annotated[tuple[str, ...], doc("Empty if left to the default.")] = ()
    handlers: Annotated[
        tuple[str, ...], doc("The runtime handlers that are set up. Empty if unknown.")
    ] = ()
    default_handler: Annotated[str, doc("The handler of pods with no RuntimeClass.")] = ""
    default_handler_file: Annotated[str, doc("The config file that chooses that handler.")] = ""
    leaking_toolkit_config: Annotated[
        str, doc("The config, if any, under which that handler obeys NVIDIA_VISIBLE_DEVICES.")
    ] = ""


class CdiHookStatus(Model, frozen=True, kw_only=True):
    """The CDI hook, which puts the driver in each GPU container's ld.so.cache."""

    directory: Annotated[str, doc("Where it is installed on the node.")] = ""
    failure: Annotated[str, doc("Why the node goes without it.")] = ""
