"""The CDI hook under a real containerd and runc, against ordinary and hostile images."""

import json
import shutil
from pathlib import Path

import pytest

from gpuyard.hook import ldcache
from gpuyard.host import hook_install
from gpuyard.host.node_paths import CDI_SPEC
from gpuyard.host.root import Root
from gpuyard.sandbox import images, programs
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster import loaders
from tests.cluster.helpers import BINARIES, Cluster, eventually, pod
from tests.cluster.loaders import CUDA_SEARCH_PATH, FIND_LIBCUDA, LOCKED_DOWN, compat_in_cache
from tests.commands import as_json, findings
from tests.cuda_images import COMPAT, LDCONFIG, compat_folder, write_files

OLDER, NEWER = "580.95.05", "590.48.01"
DRIVER = "libcuda.so.1 => /usr/lib64/libcuda.so.1"
# A folder of the node that no pod may reach except as a volume.
OUTSIDE = "/srv/outside"
MARK = f"open('{OUTSIDE}/imported', 'w')".encode()
HOSTILE = {
    "etc-outside": {"/etc": f"../../../../../../../..{OUTSIDE}/etc"},
    "cache-outside": {"/etc/ld.so.cache": f"/proc/1/root{OUTSIDE}/etc/ld.so.cache"},
    "compat-outside": {COMPAT: f"{OUTSIDE}{COMPAT}"},
    "config-outside": compat_folder(OLDER) | {"/etc/nvidia": f"/proc/1/root{OUTSIDE}"},
    "etc-in-a-volume": {"/etc/nvidia": "/volume", "/etc/ld.so.cache": "/volume/etc/ld.so.cache"},
    "damaged-cache": {"/etc/ld.so.cache": b"glibc-ld.so.cache1.1" + b"\xff" * 500},
    "huge-cache": {"/etc/ld.so.cache": bytes(ldcache.MOST_BYTES + 1)},
    "environment": {"/json.py": MARK, "/encodings/__init__.py": MARK, "/evil.so": b"broken"},
}
# A hook that inherited these would run the image's code, and its loader would log to the node.
HOSTILE_ENVIRONMENT = {
    "PYTHONPATH": "/proc/self/cwd",
    "LD_PRELOAD": "/proc/self/cwd/evil.so",
    "LD_DEBUG": "files",
    "LD_DEBUG_OUTPUT": f"{OUTSIDE}/loaded",
}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    busybox, red_hat = images.busybox_layer(programs.ensure(BINARIES)), loaders.red_hat_loader()
    tools = busybox | {"/sbin/ldconfig": Path(LDCONFIG)}
    no_etc = {path: entry for path, entry in busybox.items() if not path.startswith("/etc")}
    plain, cuda = {"PATH": images.PATH}, {"PATH": images.PATH, "LD_LIBRARY_PATH": CUDA_SEARCH_PATH}
    styles = {
        "older": ([tools, loaders.own_loader(), compat_in_cache(OLDER)], plain),
        "older-red-hat": ([tools, red_hat, compat_in_cache(OLDER, format="compat")], plain),
        "older-cuda": ([tools, red_hat, compat_in_cache(OLDER)], cuda),
        "newer": ([tools, red_hat, loaders.layer(compat_folder(NEWER, [580]))], cuda),
        "distroless": ([red_hat, compat_in_cache(OLDER)], {"LD_PRELOAD": "libcuda.so.1"}),
    } | {
        name: (
            [no_etc, red_hat, loaders.layer(files)],
            plain | (HOSTILE_ENVIRONMENT if name == "environment" else {}),
        )
        for name, files in HOSTILE.items()
    }
    path = tmp_path_factory.mktemp("images") / "styles.tar"
    images.write_archive(
        path, *(images.Image(image(name), it, env=env) for name, (it, env) in styles.items())
    )
    return path


def image(style):
    return f"test.local/{style}:1"


@pytest.fixture(scope="module")
def running(start_sandbox, archive):
    with start_sandbox(NodeSpec("gpu", "t4:8")) as sandbox, Cluster(sandbox) as cluster:
        sandbox.load(archive)
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.clear()


def locked_down(style, script):
    return pod("gpu", script, image=image(style), securityContext=LOCKED_DOWN)


def outputs(cluster, manifests):
    """Runs the pods side by side, and returns what each printed, by its key."""
    names = {key: cluster.create(manifest) for key, manifest in manifests.items()}
    for name in names.values():
        cluster.wait_phase(name, "Succeeded")
    return {key: cluster.sandbox.kubectl("logs", name).stdout for key, name in names.items()}


def test_the_right_libcuda_loads_for_a_plain_user_on_a_read_only_root(cluster):
    script = f"{FIND_LIBCUDA}; /sbin/ldconfig -p"
    manifests = {it: locked_down(it, script) for it in ("older", "older-red-hat", "newer")}
    manifests["distroless"] = locked_down("distroless", "")
    manifests["distroless"]["spec"]["containers"][0]["command"] = ["/ld.so", "--list", "/libc.so"]

    printed = outputs(cluster, manifests)

    assert DRIVER in printed["distroless"]
    assert f"libcuda.so.1 => {COMPAT}/libcuda.so.1" in printed["newer"]
    for style in ("older", "older-red-hat"):
        assert DRIVER in printed[style]
        # The entrypoint of NVIDIA's images takes this line as the sign that there is a driver.
        assert "libcuda.so.1 (libc6,x86-64) => /usr/lib64/libcuda.so.1" in printed[style]
        assert "libown.so.1 (libc6,x86-64) => /app/libown.so.1" in printed[style]


def test_pythons_find_library_finds_the_driver(cluster):
    shutil.copy(LDCONFIG, cluster.sandbox.node("gpu").root / "tmp/ldconfig")
    manifest = pod(
        "gpu",
        "python3 -c 'import ctypes.util; print(ctypes.util.find_library(\"cuda\"))'",
        image=cluster.sandbox.images.gpuyard,
        securityContext=LOCKED_DOWN,
        volumeMounts=[{"name": "ldconfig", "mountPath": "/sbin/ldconfig"}],
        spec={"volumes": [{"name": "ldconfig", "hostPath": {"path": "/tmp/ldconfig"}}]},
    )
    assert cluster.run(manifest) == "libcuda.so.1\n"


def test_hostile_images_start_and_reach_nothing_outside_their_root(cluster):
    outside = cluster.sandbox.node("gpu").root / OUTSIDE.lstrip("/")
    write_files(outside, compat_folder(NEWER) | {"/etc/ld.so.cache": b"the node's"})

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in outside.rglob("*")}

    before, script = contents(), f"unset LD_DEBUG; {FIND_LIBCUDA}"
    manifests = {style: pod("gpu", script, image=image(style)) for style in HOSTILE}
    with_volume = manifests["etc-in-a-volume"]["spec"]
    with_volume["volumes"] = [{"name": "outside", "hostPath": {"path": OUTSIDE}}]
    with_volume["containers"][0]["volumeMounts"] = [{"name": "outside", "mountPath": "/volume"}]

    printed = outputs(cluster, manifests)

    assert [style for style in HOSTILE if DRIVER not in printed[style]] == []
    assert contents() == before


def test_the_hook_moves_to_where_it_can_execute_and_containers_start_without_it(cluster):
    node = cluster.sandbox.node("gpu")
    places = ["/var/lib/gpuyard/cdi-hook", "/run/gpuyard/cdi-hook", "/opt/gpuyard-cdi-hook"]

    def forbid(place):
        node.run(["mkdir", "-p", place])
        node.run(["mount", "-t", "tmpfs", "-o", "noexec", "tmpfs", place])

    def hook():
        return cluster.report("gpu")["host"]["cdiHook"]

    assert hook()["directory"].startswith(places[0])
    try:
        forbid(places[1])
        forbid(places[0])
        # The spec still names the hook, which has just gone.
        assert cluster.run(pod("gpu", "echo started")) == "started\n"
        eventually(lambda: hook().get("directory", "").startswith(places[2]))
        assert DRIVER in cluster.run(locked_down("older", FIND_LIBCUDA))

        forbid(places[2])
        failure = eventually(lambda: hook().get("failure"))
        assert [place for place in places if place not in failure] == []
        assert "hooks" not in json.loads(node.run(["cat", CDI_SPEC]).stdout)["containerEdits"]
        assert "CdiHookUnavailable" in findings(as_json("doctor", sandbox=cluster.sandbox)[1])
        styles = ("older", "older-cuda")
        found = outputs(cluster, {it: locked_down(it, FIND_LIBCUDA) for it in styles})
        assert "libcuda.so.1 => /usr/local/nvidia/lib64/libcuda.so.1" in found["older-cuda"]
        # Mounts alone cannot help an image that has dropped that folder from its path.
        assert f"libcuda.so.1 => {COMPAT}/libcuda.so.1" in found["older"]
    finally:
        for place in places:
            node.run(["umount", "-l", place], check=False)
        node.restart("agent")
    eventually(lambda: hook().get("directory", "").startswith(places[0]))


@pytest.fixture
def bare_node(tmp_path):
    """The root of a node with no shell, no glibc and no Python."""
    (tmp_path / "var/lib").mkdir(parents=True)
    tmp_path.chmod(0o755)
    return Root(tmp_path)


def test_the_hook_runs_on_a_bare_node_and_a_damaged_copy_is_replaced(bare_node):
    directory = hook_install.install(bare_node)
    assert hook_install.command(bare_node, directory)[0] == f"{directory}/bin/ld.so"
    interpreter = bare_node / f"{directory}/bin/python3"
    interpreter.write_bytes(b"")
    assert hook_install.install(bare_node) == directory
    assert interpreter.stat().st_size


def test_an_upgrade_keeps_the_version_that_the_spec_still_names(bare_node):
    place = "/var/lib/gpuyard/cdi-hook"
    files = {f"{place}/{version}/bin/ld.so": b"" for version in ("older", "previous")}
    write_files(bare_node.path, files | {CDI_SPEC: f'"{place}/previous/bin/ld.so"'.encode()})
    directory = hook_install.install(bare_node)
    assert set(bare_node.names(place)) == {"previous", Path(directory).name}


def test_there_is_no_hook_where_selinux_could_make_it_fail_containers(bare_node):
    write_files(bare_node.path, {"/sys/fs/selinux/enforce": b"1"})
    with pytest.raises(hook_install.NotInstalled, match="SELinux"):
        hook_install.install(bare_node)
