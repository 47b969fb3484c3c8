"""What the CDI hook adds to a container's start, timed around `runc run` on a node. Needs root."""

import argparse
import json
import shutil
import statistics
import time

from benchmarks.agent import cluster_of
from benchmarks.report import Figure, show
from gpuyard.hook import ldcache
from gpuyard.host.node_paths import CDI_SPEC
from gpuyard.sandbox.cluster import NodeSpec
from tests.cuda_images import compat_folder, write_files

BUNDLE = "/var/tmp/bundle"
# As many as the cache of a large CUDA image has.
IMAGE_LIBRARIES = 1500


def write_image(root, busybox):
    names = (f"libimage{number}.so.1".encode() for number in range(IMAGE_LIBRARIES))
    cache = ldcache.with_libraries(b"", {it: b"/usr/lib/" + it for it in names}, "x86_64")
    write_files(root, compat_folder("590.48.01", [580]) | {ldcache.PATH: cache})
    shutil.copy(busybox, root / "true")


def container_config(hooks):
    namespaces = [{"type": kind} for kind in ("mount", "pid", "ipc", "uts")]
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs", "readonly": True},
        "process": {"args": ["/true"], "cwd": "/", "user": {"uid": 1000, "gid": 1000}},
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
        ],
        "linux": {"namespaces": namespaces, "cgroupsPath": "/hook-benchmark"},
        "hooks": {"createContainer": hooks},
    }


def measure(gpus="t4:1", runs=50):
    with cluster_of(NodeSpec("gpu", gpus)) as cluster:
        node = cluster.sandbox.node("gpu")
        bundle = node.root / BUNDLE.lstrip("/")
        write_image(bundle / "rootfs", node.root / "bin/busybox")
        hooks = json.loads(node.run(["cat", CDI_SPEC]).stdout)["containerEdits"]["hooks"]

        def start_ms(hooks):
            (bundle / "config.json").write_text(json.dumps(container_config(hooks)))
            began = time.perf_counter()
            node.run(["runc", "run", "--bundle", BUNDLE, "hook-benchmark"])
            return 1000 * (time.perf_counter() - began)

        pairs = [(start_ms([]), start_ms(hooks)) for _ in range(runs)]
        assert b"libnvidia-ml.so.1" in (bundle / "rootfs/etc/ld.so.cache").read_bytes()
    without, with_hook = (statistics.median(times) for times in zip(*pairs, strict=True))
    detail = f"median of {runs}: {with_hook:.0f} ms against {without:.0f} ms"
    yield Figure("The CDI hook, on a container's start", with_hook - without, "ms", 50, detail)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", default="t4:1", help="simulated cards, or host")
    show(measure(**vars(parser.parse_args())))
