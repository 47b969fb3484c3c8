"""What a container needs to use a GPU. CDI specs and plain mounts are both made from this."""

from collections.abc import Iterable

from msgspec import Struct


class Mount(Struct, frozen=True):
    """A file of the node, read-only in the container."""

    host_path: str
    container_path: str


class Hook(Struct, frozen=True):
    """A program of the node that the runtime runs once a container's mounts are in place."""

    command: tuple[str, ...]
    environment: tuple[str, ...]


class ContainerEdits(Struct, frozen=True, kw_only=True):
    env: tuple[tuple[str, str], ...] = ()
    mounts: tuple[Mount, ...] = ()
    device_nodes: tuple[str, ...] = ()
    hooks: tuple[Hook, ...] = ()


class CdiSpec(Struct, frozen=True):
    """Edits for any GPU container, and further ones by GPU or slice UUID."""

    common: ContainerEdits
    devices: dict[str, ContainerEdits]

    def device_nodes(self, ids: Iterable[str]) -> list[str]:
        own = (node for id in ids for node in self.devices[id].device_nodes)
        return list(dict.fromkeys((*self.common.device_nodes, *own)))


# Of the folders that hold the driver's libraries, the one that the cache and all links name.
LIBRARY_DIRECTORY = "/usr/lib64"
# NVIDIA's CUDA images, and most that are built on them, have this on LD_LIBRARY_PATH.
CUDA_IMAGE_SEARCH_PATH = "/usr/local/nvidia/lib64"


def library_directories(architecture: str) -> tuple[str, ...]:
    """Where the loaders of Red Hat- and Debian-style images look with no `ld.so.cache` entry.

    The image is unknown when devices are allocated, so each library goes to both places.
    """
    return LIBRARY_DIRECTORY, f"/usr/lib/{architecture}-linux-gnu"


ENVIRONMENT = (
    # Where NVIDIA's runtime is the default, the `all` in CUDA images would add every GPU.
    ("NVIDIA_VISIBLE_DEVICES", "void"),
    # Triton looks for libcuda with `ldconfig -p`, which lists it only where the CDI hook ran.
    ("TRITON_LIBCUDA_PATH", LIBRARY_DIRECTORY),
)
