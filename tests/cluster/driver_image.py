"""A stand-in for NVIDIA's driver image, which keeps its contract on a sandbox's nodes.

The test builds the image with `load`. Inside it, this same file is the program `nvidia-driver`,
and an `rmmod` that acts on the simulated kernel.
"""

import fcntl
import json
import os
import platform
import signal
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

from gpuyard.errors import GpuyardError
from gpuyard.sandbox.simulator.machine import Driver, Machine
from gpuyard.sandbox.simulator.store import Holds, Store

IMAGE = "gpuyard.local/driver"
BROKEN = "590.0.1"
# On the node: a line for each time that the module was loaded, kept or unloaded.
JOURNAL = "var/log/driver-stand-in.log"

_NODE = "/proc/1/root"
_STATE = Path("/run/nvidia/nvidia-driver.state")
_DAEMONS = Path("/run/nvidia/validations/.driver-daemons-status")
_UNPACKED = "/run/nvidia/unpacked"


def load(sandbox, directory, *tags, system=""):
    """Gives the nodes an image for each tag, which is a version and perhaps a kernel release.

    `system` ends the tags, and is by default that of the nodes.
    """
    from gpuyard.sandbox.images import PATH, File, Image, write_archive

    release = platform.freedesktop_os_release()
    system = system or release["ID"] + release["VERSION_ID"]
    program = b"#!/usr/local/bin/python3\n" + Path(__file__).read_bytes()
    programs = dict.fromkeys(("/usr/local/bin/nvidia-driver", "/sbin/rmmod"), File(program, 0o755))
    layers = [*_layers(sandbox, directory), programs]
    images = (
        Image(
            f"{IMAGE}:{tag}-{system}",
            layers,
            env={"PATH": PATH, "DRIVER_VERSION": tag.partition("-")[0]},
        )
        for tag in tags
    )
    write_archive(directory / "drivers.tar", *images)
    sandbox.load(directory / "drivers.tar")


def _layers(sandbox, directory):
    """Those of the gpuyard image, which hold Python and the simulator."""
    with tarfile.open(sandbox.images.archives[-1]) as archive:

        def blob(descriptor):
            return archive.extractfile(f"blobs/{descriptor['digest'].replace(':', '/')}").read()

        (image,) = json.load(archive.extractfile("index.json"))["manifests"]
        for number, layer in enumerate(json.loads(blob(image))["layers"]):
            path = directory / f"layer-{number}.tar"
            path.write_bytes(blob(layer))
            yield path


def _machine():
    # From in here the link to the node's root reads as "/", so it must not be resolved.
    Path.resolve = lambda path: path
    return Machine(Path(_NODE))


def _rmmod(name):
    try:
        _machine().unload_module(name)
    except GpuyardError as error:
        sys.exit(f"rmmod: ERROR: {error.message}")


def _init():
    machine, version = _machine(), os.environ["DRIVER_VERSION"]
    digest, flavour = os.environ["DRIVER_CONFIG_DIGEST"], os.environ["KERNEL_MODULE_TYPE"]
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    fcntl.flock(os.open("/run/nvidia/nvidia-driver.pid", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    _DAEMONS.parent.mkdir(exist_ok=True)
    _DAEMONS.write_text("NotReady\n")
    keep = _loaded() and _STATE.exists() and _STATE.read_text().strip() == digest
    if not keep and not _unload(machine):
        sys.exit("The driver is in use.")
    if version == BROKEN:
        sys.exit("The module does not compile for this kernel.")
    if not keep and not _can_install_headers():
        sys.exit("FATAL: RHEL entitlement may be improperly deployed.")
    flavour = None if flavour == "auto" else flavour
    machine.install_driver(Driver(version=version, flavour=flavour, root=_UNPACKED))
    if not _loaded():
        sys.exit("modprobe: ERROR: could not insert 'nvidia': No such device")
    _note(f"{'kept' if keep else 'loaded'} {version}")
    _shell(f"""
        {_NODE}/sbin/modprobe nvidia-uvm
        cp -a {_UNPACKED}/lib64 {_UNPACKED}/bin /usr/
        cp -af {_NODE}/dev/nvidia* /dev/
        mount --bind / /run/nvidia/driver
    """)
    _STATE.write_text(f"{digest}\n")
    _DAEMONS.write_text("Ready\n")
    while signal.sigwait([signal.SIGTERM]) and not _unload(machine):
        print("The driver is in use.", flush=True)


def _can_install_headers():
    if "ID=rhel" not in Path("/host-etc/os-release").read_text():
        return True
    needed = ("etc-pki-entitlement/*.pem", "rhsm/rhsm.conf", "redhat.repo")
    return all(any(Path("/run/secrets").glob(pattern)) for pattern in needed)


def _loaded():
    return Path("/sys/module/nvidia/refcnt").exists()


def _unload(machine):
    if any(Path("/sys/module/nvidia/holders").glob("*")):
        return False
    store = Store(_NODE)
    with closing(Holds(store)) as holds:
        cards = store.read()["cards"]
        if any(card["processes"] or holds.held_by_others(card["uuid"]) for card in cards):
            return False
    _shell("umount -l /run/nvidia/driver 2>/dev/null || true")
    if _loaded():
        machine.remove_driver()
        _note("unloaded")
    return True


def _note(line):
    with open(f"/{JOURNAL}", "a") as journal:
        print(line, file=journal)


def _shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


if __name__ == "__main__":
    if Path(sys.argv[0]).name == "rmmod":
        _rmmod(*sys.argv[1:])
    else:
        assert sys.argv[1:] == ["init"], sys.argv
        _init()
