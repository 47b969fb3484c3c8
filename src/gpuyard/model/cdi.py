"""The device nodes, mounts and variables that a container needs in order to use a GPU.

The types follow the Container Device Interface (CDI). Both injection modes, `cdi` and `mounts`, are
generated from these types.
"""

from collections.abc import Iterable

from msgspec import Struct


class Mount(Struct, frozen=True):
    """A read-only bind mount of a node's file or directory into a container."""

    host_path: str
    container_path: str


class Hook(Struct, frozen=True):
    """A program on the node that the runtime runs once a container's mounts are in place."""

    command: tuple[str, ...]
    environment: tuple[str, ...]


class ContainerEdits(Struct, frozen=True, kw_only=True):
    """What to add to a container, like `containerEdits` in a CDI spec."""

    env: tuple[tuple[str, str], ...] = ()
    mounts: tuple[Mount, ...] = ()
    device_nodes: tuple[str, ...] = ()
    hooks: tuple[Hook, ...] = ()


class CdiSpec(Struct, frozen=True):
    """The edits for every GPU container, and the further edits by GPU or MIG device UUID."""

    common: ContainerEdits
    devices: dict[str, ContainerEdits]

    def device_nodes(self, ids: Iterable[str]) -> list[str]:
        """Returns the device nodes that a container with these device UUIDs needs."""
        own = (node for id in ids for node in self.devices[id].device_nodes)
        return list(dict.fromkeys((*self.common.device_nodes, *own)))


# The driver's libraries are mounted into several directories of a container. The ld.so.cache and
# all symbolic links point into this directory.
LIBRARY_DIRECTORY = "/usr/lib64"
# NVIDIA's CUDA images, and most that are built on them, have this on LD_LIBRARY_PATH.
CUDA_IMAGE_SEARCH_PATH = "/usr/local/nvidia/lib64"


def library_directories(architecture: str) -> tuple[str, ...]:
    """Returns the directories in a container that the driver's libraries are mounted into.

    The loaders of Red Hat- and Debian-style images search these directories even with no
    `ld.so.cache` entry. The image is unknown when devices are allocated, so each library goes to
    both.
    """
    return LIBRARY_DIRECTORY, f"/usr/lib/{architecture}-linux-gnu"


ENVIRONMENT = (
    # Where NVIDIA's runtime is the default, the `all` in CUDA images would add every GPU.
    ("NVIDIA_VISIBLE_DEVICES", "void"),
    # Triton looks for libcuda with `ldconfig -p`, which lists it only where the CDI hook ran.
    ("TRITON_LIBCUDA_PATH", LIBRARY_DIRECTORY),
)
