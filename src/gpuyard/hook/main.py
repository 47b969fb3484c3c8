"""The hook's entry point, which the runtime calls once a container's mounts are in place."""

import json
import os
import signal
import sys

from gpuyard.hook import forward_compatibility, ldcache, libraries, other_gpus
from gpuyard.hook.container_root import ContainerRoot

TYPE_CHECKING = False  # Importing `typing` for its constant would slow every container's start.
if TYPE_CHECKING:
    from collections.abc import Callable

SELF_TEST = "self-test"
SELF_TEST_PASSED = "passed"
# The runtime fails a container whose hook passes its timeout, so the hook keeps its own.
_DEADLINE_SECONDS = 10


def main() -> None:
    """Exits with 0 whatever happens, since any other status would fail the container."""
    signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
    signal.alarm(_DEADLINE_SECONDS)
    os.umask(0o022)
    _attempt(_self_test if sys.argv[1:] == [SELF_TEST] else _prepare_container)
    os._exit(0)


def _prepare_container() -> None:
    """The arguments are those of `gpuyard.hook.arguments`."""
    driver_version, compat, directory, *names = sys.argv[1:]
    bundle = json.loads(sys.stdin.read())["bundle"]
    with open(f"{bundle}/config.json", encoding="utf-8") as file:
        config = json.load(file)
    root = ContainerRoot(os.path.join(bundle, config["root"]["path"]))
    devices = [device["path"] for device in config.get("linux", {}).get("devices", ())]
    newer = (
        forward_compatibility.usable_libraries(root, driver_version) if compat == "compat" else []
    )
    _attempt(lambda: libraries.update_cache(root, directory, names, newer))
    _attempt(lambda: libraries.update_musl_path(root, directory))
    _attempt(lambda: other_gpus.limit_graphics(root, devices))
    _attempt(lambda: other_gpus.forbid_making_device_nodes(root))


def _self_test() -> None:
    """Show that the installed copy runs: its modules are imported by now, and it builds a cache."""
    path = b"/usr/lib64/libcuda.so.1"
    if path in ldcache.with_libraries(b"", {b"libcuda.so.1": path}, os.uname().machine):
        print(SELF_TEST_PASSED, flush=True)


def _attempt(step: "Callable[[], None]") -> None:
    try:
        step()
    except Exception as error:
        print(f"gpuyard's CDI hook: {error!r}", file=sys.stderr, flush=True)
