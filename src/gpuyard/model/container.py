"""What a container needs to use a GPU. CDI specs and plain mounts are both made from this."""

from collections.abc import Iterable

from msgspec import Struct


class Mount(Struct, frozen=True):
    """A file of the node, read-only in the container."""

    host_path: str
    container_path: str


class Edits(Struct, frozen=True, kw_only=True):
    env: tuple[tuple[str, str], ...] = ()
    mounts: tuple[Mount, ...] = ()
    device_nodes: tuple[str, ...] = ()


class Needs(Struct, frozen=True):
    """Edits for any GPU container, and further ones by GPU or slice UUID."""

    common: Edits
    devices: dict[str, Edits]

    def device_nodes(self, ids: Iterable[str]) -> list[str]:
        own = (node for id in ids for node in self.devices[id].device_nodes)
        return list(dict.fromkeys((*self.common.device_nodes, *own)))


def library_directories(architecture: str) -> tuple[str, ...]:
    """Where the loaders of Red Hat- and Debian-style images look with no `ld.so.cache` entry.

    The image is unknown when devices are allocated, so each library goes to both places. That
    leaves the image's cache and LD_LIBRARY_PATH as they are, and needs no hook.
    """
    return "/usr/lib64", f"/usr/lib/{architecture}-linux-gnu"


ENVIRONMENT = (
    # Where NVIDIA's runtime is the default, the `all` in CUDA images would add every GPU.
    ("NVIDIA_VISIBLE_DEVICES", "void"),
    # Triton looks for libcuda with `ldconfig -p`, which knows only the image's own libraries.
    ("TRITON_LIBCUDA_PATH", "/usr/lib64"),
)
