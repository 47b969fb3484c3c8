import gzip
import io
import json
import os
import subprocess
import tarfile
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.cli.main import main
from gpuyard.errors import GpuyardError, UsageError
from gpuyard.sandbox.cluster import archives, cgroups, linux, passthrough, spec, state, waiting
from gpuyard.sandbox.cluster.plan import Bind
from gpuyard.sandbox.cluster.process import Process


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUYARD_SANDBOX_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("GPUYARD_CACHE", str(tmp_path / "home/cache"))
    return tmp_path / "home"


def sandbox(*args):
    return CliRunner().invoke(main, ["sandbox", *args])


def test_without_root_up_says_so_and_does_nothing(home, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    result = sandbox("up")
    assert (result.exit_code, "needs root" in result.stderr) == (1, True)
    assert not home.exists()


def test_a_wrong_fault_is_answered_with_the_right_ones_once():
    result = sandbox("fault", "a", "--gpu", "0", "79")
    assert (result.exit_code, result.stderr.count("power-brake")) == (2, 1)


def test_help_lists_the_models_and_the_faults():
    assert "b200" in sandbox("up", "--help").stdout
    assert "power-brake" in sandbox("fault", "--help").stdout


def test_without_the_extra_up_names_it(home, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name != "pyroute2")
    assert "gpuyard[sandbox]" in sandbox("up").stderr
    assert not home.exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["up", "--name", "../etc"], "cannot name a sandbox"),
        (["down", "--name", ""], "cannot name a sandbox"),
        (["up", "--node", "t4:1"], "NAME=GPUS"),
        (["up", "--node", "Big=t4:1"], "cannot name a node"),
        (["up", "--node", "a=t5:1"], "no simulated GPU model"),
        (["up", "--node", "a=t4:1", "--node", "a=none"], "Two nodes are named a"),
        (["up", "--mount", "/usr"], "would hide"),
        (["up", "--mount", "/no/such/place"], "not a directory"),
        (["fault", "a", "--gpu", "0", "xid"], "needs a code"),
        (["fault", "a", "--gpu", "0", "lost", "79"], "no other fault takes one"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_made(home, monkeypatch, args, message):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    result = sandbox(*args)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not home.exists()


@given(st.text() | st.from_regex(r"[a-z./\n-]{0,5}=(none|t4:1)", fullmatch=True))
def test_a_node_is_refused_or_has_a_name_that_is_safe_in_paths(text):
    try:
        name = spec.parse_node(text).name
    except UsageError:
        return
    assert all(part.replace("-", "").isalnum() for part in name.split("."))
    assert not name.startswith("-")


def test_down_leaves_a_directory_that_is_no_sandbox(home, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    (home / "photos").mkdir(parents=True)
    (home / "photos/cat.jpg").touch()
    assert "not a sandbox's" in sandbox("down", "--name", "photos").stderr
    assert (home / "photos/cat.jpg").exists()


def test_emptying_follows_no_symbolic_link(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").touch()
    (tmp_path / "state/deep").mkdir(parents=True)
    for link in ("state/link", "state/deep/link", "alias"):
        (tmp_path / link).symlink_to(tmp_path / "outside")
    state.empty(tmp_path / "state")
    state.empty(tmp_path / "alias")
    assert list((tmp_path / "state").iterdir()) == []
    assert (tmp_path / "outside/file").exists()


def test_a_process_that_only_shares_the_pid_is_not_killed():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        process = Process.find(child.pid)
        msgspec.structs.replace(process, started=process.started - 1).kill()
        msgspec.structs.replace(process, boot_id="an earlier boot").kill()
        assert process.running()
        process.kill()
        assert not process.running()


def test_a_wait_that_times_out_explains_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(waiting, "SECONDS", 0)
    (tmp_path / "etcd.log").write_text("starting\nno space left\n")
    with pytest.raises(GpuyardError, match=r"(?s)waiting for etcd.*no space left"):
        waiting.wait("etcd", lambda: False, lambda: waiting.tail(tmp_path / "etcd.log"))


@given(st.text(st.sampled_from(" \t\n\\ab-é04"), min_size=1))
def test_mount_points_are_read_whatever_their_names(name):
    escaped = "".join(f"\\{ord(each):03o}" if each in " \t\n\\" else each for each in name)
    (mount,) = linux.parse_mountinfo(f"1 2 0:3 / /{escaped} rw shared:1 - tmpfs x rw,size=1k\n")
    assert (mount.point, mount.type) == (Path("/", name), "tmpfs")


MEMBERSHIP = "3:cpu,cpuacct:/docker/1/job\n2:name=systemd:/a\n1:rdma:/\n0::/user.slice\n"


def test_groups_are_found_below_the_callers_in_each_mounted_hierarchy():
    mounts = linux.parse_mountinfo(
        "1 0 0:1 / /sys/fs/cgroup rw - tmpfs tmpfs rw\n"
        "2 1 0:2 /docker/1 /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
        "3 1 0:3 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,xattr,name=systemd\n"
        "4 1 0:4 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
    )
    groups = cgroups.locate(MEMBERSHIP, mounts)
    assert [group.directory.removeprefix("/sys/fs/cgroup/") for group in groups] == [
        "cpu,cpuacct/job",
        "systemd/a",
        "unified/user.slice",
    ]
    assert not cgroups.unified(groups)

    covered = mounts + linux.parse_mountinfo("5 1 0:4 / /sys/fs/cgroup rw - cgroup2 none rw\n")
    groups = cgroups.locate(MEMBERSHIP, covered)
    assert [group.directory for group in groups] == ["/sys/fs/cgroup/user.slice"]
    assert cgroups.unified(groups)


def test_a_drivers_own_links_stay_links_and_others_become_files(tmp_path):
    real, own, foreign = (tmp_path / f"libcuda.so{end}" for end in (".580.1", ".1", ""))
    real.touch()
    own.symlink_to(real.name)
    (tmp_path / "alternative").symlink_to(real)
    foreign.symlink_to(tmp_path / "alternative")
    binds, links = passthrough.mirror([str(real), str(own), str(foreign)])
    assert links == {str(own): real.name}
    assert binds == [Bind(str(real), str(real), True), Bind(str(real), str(foreign), True)]


def tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, value in files.items():
            content = json.dumps(value).encode()
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def oci(annotations):
    return tar({"oci-layout": {}, "index.json": {"manifests": [{"annotations": annotations}]}})


DOCKER = tar({"./manifest.json": [{"RepoTags": ["app:1"]}], "layer.tar": "x" * 20000})


@pytest.mark.parametrize(
    "content",
    [
        DOCKER,
        gzip.compress(DOCKER),
        oci({"io.containerd.image.name": "app:1", "org.opencontainers.image.ref.name": "1"}),
        oci({"org.opencontainers.image.ref.name": "app:1"}),
    ],
    ids=["docker", "gzipped", "buildkit", "podman"],
)
def test_archives_give_their_images_names(tmp_path, content):
    (tmp_path / "in").write_bytes(content)
    assert archives.stage(tmp_path / "in", tmp_path / "out") == ["app:1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a whole tar"),
        (b"FROM busybox\n", "not a whole tar"),
        (DOCKER[:5000], "not a whole tar"),
        (gzip.compress(DOCKER)[:-20], "not a whole tar"),
        (tar({"bin/sh": ""}), "neither a manifest.json"),
        (tar({"manifest.json": {"name": "extension"}}), "not an image archive"),
        (tar({"manifest.json": "x" * (5 << 20)}), "larger than 4 MiB"),
        (tar({"manifest.json": [{"RepoTags": None}]}), "has a name"),
        (oci({"org.opencontainers.image.ref.name": "latest"}), "has a name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_is_named_with_its_fault(tmp_path, content, message):
    (tmp_path / "bad.tar").write_bytes(content)
    with pytest.raises(GpuyardError, match=message) as raised:
        archives.stage(tmp_path / "bad.tar", tmp_path / "out")
    assert "bad.tar" in raised.value.message
    assert "docker save" in raised.value.next_step
