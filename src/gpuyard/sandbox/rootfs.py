"""Builds a node's root file system: enough for kubelet and containerd, and nothing of NVIDIA's."""

import functools
import os
import platform
import shlex
import shutil
from pathlib import Path

from gpuyard.errors import GpuyardError
from gpuyard.sandbox import busybox, libraries
from gpuyard.sandbox.programs import Programs

PROGRAMS = "/opt/sandbox"
PATH = f"{PROGRAMS}/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_DIRECTORIES = (
    f"{PROGRAMS} /bin /dev /etc /home /mnt /proc /root /run /sbin /sys /tmp"
    " /usr/bin /usr/lib /usr/local/bin /usr/sbin /var/lib /var/log /var/tmp"
).split()
_RUN_ON_NODES = ("kubelet", "containerd", "containerd-shim-runc-v2", "ctr", "runc")
# For a subPath, kubelet calls mount with --no-canonicalize, which busybox's lacks.
_UTIL_LINUX = ("mount", "umount")
# These would act on the host's kernel. The simulator brings a modprobe of its own.
_MODULE_APPLETS = {"depmod", "insmod", "modprobe", "rmmod"}


def populate(root: Path, programs: Programs) -> None:
    """Fills `root` with copies, never links to the host's files. Other files in it are kept."""
    for name in _DIRECTORIES:
        _inside(root, name).mkdir(parents=True, exist_ok=True)
    for name in ("/tmp", "/var/tmp"):
        _inside(root, name).chmod(0o1777)

    copies, applets = _contents(programs)
    for name, source in copies.items():
        shutil.copyfile(source, _cleared_path(root, name)).chmod(0o755)
    for name, content in _settings().items():
        _cleared_path(root, name).write_bytes(content)
    # Relative, so that they also hold for the agent, which sees this root at /host.
    links = {f"/bin/{applet}": "busybox" for applet in applets} | {
        "/usr/bin/env": "../../bin/busybox",
        "/etc/mtab": "../proc/self/mounts",
        "/var/run": "../run",
    }
    for name, target in links.items():
        if not os.path.lexists(link := f"{root}{name}"):
            os.symlink(target, link)


@functools.cache
def _contents(programs: Programs) -> tuple[dict[str, Path], set[str]]:
    tools = {f"/bin/{name}": _util_linux(name) for name in _UTIL_LINUX}
    # This also copies runc's libseccomp out of PROGRAMS, as it must: `runc init` runs from a
    # sealed copy of runc, from where the search path relative to the program leads nowhere.
    linked = [*map(programs.path, _RUN_ON_NODES), *programs.cni_directory.iterdir()]
    copies = libraries.closure([*linked, *tools.values()]) | tools
    copies["/bin/busybox"] = programs.path("busybox")
    applets = busybox.applets(programs.path("busybox")) - _MODULE_APPLETS - set(_UTIL_LINUX)
    return copies, applets


def _util_linux(name: str) -> Path:
    found = shutil.which(name, path=os.pathsep.join(["/usr/bin", "/bin", *os.get_exec_path()]))
    if found is None or Path(found).resolve().name == "busybox":
        raise GpuyardError(
            f"The sandbox's nodes need util-linux's {name}, which this machine lacks.",
            "Install the package mount (Debian, Ubuntu) or util-linux.",
        )
    return Path(found)


def _settings() -> dict[str, bytes]:
    host = platform.freedesktop_os_release()
    kept = ("ID", "NAME", "PRETTY_NAME", "VERSION_ID", "VERSION_CODENAME")
    release = "".join(f"{key}={_quoted(host[key])}\n" for key in kept if key in host)
    return {
        "/etc/group": busybox.GROUP,
        "/etc/hosts": b"127.0.0.1 localhost\n::1 localhost\n",
        "/etc/nsswitch.conf": b"passwd: files\ngroup: files\nhosts: files\n",
        "/etc/os-release": release.encode(),
        "/etc/passwd": busybox.PASSWD,
        "/etc/resolv.conf": b"",
    }


def _quoted(value: str) -> str:
    # kubelet, through cAdvisor, strips only double quotes.
    return value if shlex.quote(value) == value else f'"{value}"'


def _inside(root: Path, name: str) -> Path:
    return root / name.lstrip("/")


def _cleared_path(root: Path, name: str) -> Path:
    """Returns a path that is safe to write, after removing any link that could leave the root."""
    path = _inside(root, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    return path
