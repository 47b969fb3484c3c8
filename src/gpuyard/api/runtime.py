"""The part of a GpuNode's status that describes the node's container runtime."""

from typing import Annotated, Literal

from gpuyard.api.meta import Model, doc

CdiState = Literal["on", "off", "awaiting-restart", "unsupported", "unknown"]
# The NVIDIA Container Toolkit's setting that lets any image take GPUs with NVIDIA_VISIBLE_DEVICES.
VISIBLE_DEVICES_SETTING = "accept-nvidia-visible-devices-envvar-when-unprivileged"


class RuntimeStatus(Model, frozen=True, kw_only=True):
    """The container runtime that runs the node's pods, as its config files describe it."""

    name: Annotated[str, doc("The runtime's name, such as `containerd` or `cri-o`.")] = ""
    config_file: Annotated[
        str,
        doc(
            "The config file in which to change a setting for pods, so that no other file "
            "overrides it."
        ),
    ] = ""
    config_table: Annotated[
        str, doc("The TOML table in `configFile` that holds the CDI settings.")
    ] = ""
    cdi: Annotated[
        CdiState,
        doc(
            "Whether the running runtime reads Container Device Interface (CDI) specs from "
            "/run/cdi. awaiting-restart means that the config turns CDI on but has changed since "
            "the runtime started. Absent means unknown."
        ),
    ] = "unknown"
    cdi_spec_dirs: Annotated[
        tuple[str, ...],
        doc("The runtime's cdi_spec_dirs setting. Absent if the runtime uses its default."),
    ] = ()
    handlers: Annotated[
        tuple[str, ...],
        doc("The configured runtime handlers, which a RuntimeClass can name. Absent if unknown."),
    ] = ()
    default_handler: Annotated[
        str, doc("The runtime handler of pods that name no RuntimeClass.")
    ] = ""
    default_handler_file: Annotated[
        str, doc("The config file that sets the default runtime handler.")
    ] = ""
    leaking_toolkit_config: Annotated[
        str,
        doc(
            "Set if the default handler is NVIDIA's runtime and lets any container take GPUs with "
            "NVIDIA_VISIBLE_DEVICES. The value is the NVIDIA Container Toolkit's config file, "
            "where that can be turned off."
        ),
    ] = ""


class CdiHookStatus(Model, frozen=True, kw_only=True):
    """gpuyard's CDI hook, which adds the driver's libraries to each GPU container's ld.so.cache."""

    directory: Annotated[str, doc("The directory on the node in which the hook is installed.")] = ""
    failure: Annotated[
        str, doc("Why the hook could not be installed. Containers then start without the hook.")
    ] = ""
