"""The CDI hook, which makes a container's dynamic loader find the node's NVIDIA driver.

The container runtime runs the hook on the node, as root, against an image that may be hostile.
So the hook executes nothing of the image, and reaches its files only through `ContainerRoot`.

Every GPU container waits for the hook, and `gpuyard.host.hook_bundle` copies whatever the hook
imports to the node. So these modules import only the lighter parts of the standard library.
"""


def arguments(
    driver_version: str, directory: str, names: list[str], *, allow_compat: bool
) -> list[str]:
    """The hook's arguments for a driver whose libraries, `names`, are mounted in `directory`."""
    return [driver_version, "compat" if allow_compat else "no-compat", directory, *names]
