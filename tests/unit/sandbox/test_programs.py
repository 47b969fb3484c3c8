import functools
import hashlib
import http.server
import io
import json
import platform
import shutil
import subprocess
import sys
import tarfile
import threading
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.errors import GpuyardError, UsageError
from gpuyard.sandbox import programs
from gpuyard.sandbox.programs import apt, catalog, conda, distribution

pytestmark = pytest.mark.integration

DEBIAN = {"ID": "debian", "VERSION_CODENAME": "bookworm"}
UBUNTU = {"ID": "ubuntu", "VERSION_CODENAME": "noble"}


def script(path, body="echo v1.7.24"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUYARD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    for file in catalog.PACKAGE_OF:
        script(tmp_path / "my programs" / file)
    return tmp_path / "my programs"


def test_a_given_folder_is_used_without_the_cache_or_rattler(folder, cache_folder):
    code = (
        "import pathlib, sys; from gpuyard.sandbox import programs;"
        "print(programs.ensure(pathlib.Path(sys.argv[1])).path('etcd'), 'rattler' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, folder], text=True)
    assert output == f"{folder}/bin/etcd False\n"
    assert not cache_folder.exists()


def test_everything_wrong_with_a_given_folder_is_named_at_once(folder):
    (folder / "bin/kubelet").unlink()
    (folder / "cni/ptp").chmod(0o644)
    script(folder / "bin/runc", "echo libseccomp.so.2: not found >&2; exit 127")
    script(folder / "bin/containerd", "echo containerd 1.6.20~ds1")
    shutil.copy(shutil.which("true"), folder / "bin/busybox")
    with pytest.raises(GpuyardError) as raised:
        programs.ensure(folder)
    assert raised.value.message.splitlines()[1:] == [
        "  bin/kubelet (kubernetes-node) is missing",
        "  bin/runc (runc) does not run (libseccomp.so.2: not found)",
        "  bin/containerd (containerd) is version 1.6.20, and CDI needs 1.7.2 or newer",
        "  bin/busybox (busybox-static) is not statically linked",
        "  cni/ptp (containernetworking-plugins) does not run (Permission denied)",
    ]


def test_a_given_folder_must_exist(tmp_path):
    with pytest.raises(GpuyardError, match="typo is not a folder"):
        programs.ensure(tmp_path / "typo")


def test_an_unknown_tool_is_answered_with_the_known_ones():
    with pytest.raises(UsageError, match="helm, prometheus"):
        programs.tool("kustomize")


@pytest.fixture
def channel(tmp_path, monkeypatch):
    """A channel on loopback whose only package is pinned as helm."""
    package = tmp_path / "channel/linux-64/helm-1-0.tar.bz2"
    package.parent.mkdir(parents=True)
    paths = {"paths": [{"_path": "bin/helm"}, {"_path": "bin/spare"}]}
    files = {"bin/helm": "#!/bin/sh\n", "bin/spare": "", "info/paths.json": json.dumps(paths)}
    with tarfile.open(package, "w:bz2") as tar:
        for name, text in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(text)
            tar.addfile(info, io.BytesIO(text.encode()))
    content = package.read_bytes()
    checksum = hashlib.sha256(content).hexdigest()
    pin = catalog.Pin("helm", "1", "0", len(content), checksum, ("bin/helm",), "tar.bz2")
    monkeypatch.setitem(catalog.PINS.tools, "helm", pin)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=package.parents[1])
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        local = types.SimpleNamespace(base_url=f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr("rattler.Channel", lambda name: local)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield package
        server.shutdown()


def kept(cache_folder):
    return [path for path in cache_folder.rglob("*") if path.is_file() and path.name != ".lock"]


def test_a_tool_is_fetched_once_and_only_its_program_is_kept(channel, cache_folder):
    reports, size = [], channel.stat().st_size
    helm = programs.tool("helm", lambda *report: reports.append(report))
    assert (reports[0], reports[-1]) == (("helm", 0, size), ("helm", size, size))
    assert kept(cache_folder) == [helm]
    channel.unlink()
    assert programs.tool("helm") == helm


async def test_a_tool_can_be_fetched_from_inside_an_event_loop(channel):
    assert programs.tool("helm").read_text() == "#!/bin/sh\n"


def test_a_download_with_another_checksum_is_refused(channel, cache_folder):
    channel.write_bytes(channel.read_bytes() + b"\0")
    with pytest.raises(GpuyardError, match="pinned checksum"):
        programs.tool("helm")
    assert kept(cache_folder) == []


def test_a_failed_download_names_the_package_and_the_way_out(channel, cache_folder):
    channel.unlink()
    with pytest.raises(GpuyardError, match=r"Cannot fetch helm 1 .*404.*--binaries"):
        programs.tool("helm")
    assert kept(cache_folder) == []


@given(st.binary(), st.binary())
def test_relocating_changes_only_the_search_path_and_moves_no_byte(before, after):
    prefix = b"/build/placehold_placehold"
    search = prefix + b"/lib:" + prefix + b"/lib64"
    relative = b"$ORIGIN/../lib:$ORIGIN/../lib64".ljust(len(search), b"\0")
    assert conda.relocate(before + search + b"\0" + after, prefix) == (
        before + relative + b"\0" + after
    )


def test_the_distributions_own_mirror_is_tried_before_a_vendors():
    targets = (
        "https://vendor.example/ bookworm\n"
        "http://mirror.example/debian-security/ bookworm-security\n"
        "http://mirror.example/debian/ bookworm\n"
        "http://mirror.example/debian/ bookworm\n"
    )
    assert apt.mirrors(targets, DEBIAN) == [
        "http://mirror.example/debian/",
        "https://vendor.example/",
    ]


@pytest.mark.parametrize(
    ("system", "suites"), [(DEBIAN, ["trixie"]), (UBUNTU, ["noble", "noble-updates"])]
)
def test_sources_trust_only_the_distributions_keyring(system, suites):
    lines = apt.sources("http://mirror.example/", system).splitlines()
    assert [line.partition("example/ ")[2].split()[0] for line in lines] == suites
    assert all(f"signed-by=/usr/share/keyrings/{system['ID']}-archive" in line for line in lines)


@pytest.fixture
def fedora(folder, monkeypatch):
    """A host that has no apt, and its own copies of the programs."""
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": "fedora"})
    monkeypatch.setattr(distribution, "_FOLDERS", {"bin": (), "cni": (folder / "cni",)})
    monkeypatch.setenv("PATH", str(folder / "bin"))
    (folder.parent / "into").mkdir()
    return folder.parent / "into"


def test_without_apt_the_hosts_programs_are_copied(fedora):
    distribution.fetch(fedora, print)
    copied = {str(path.relative_to(fedora)) for path in fedora.glob("*/*")}
    assert copied == {file for files in catalog.DISTRIBUTION_PACKAGES.values() for file in files}


def test_without_apt_or_a_good_copy_the_packages_to_install_are_named(fedora, folder):
    script(folder / "bin/containerd", "echo containerd 1.7.1")
    (folder / "cni/bridge").unlink()
    with pytest.raises(GpuyardError, match=r"fedora.*1\.7\.1.*bridge is missing") as raised:
        distribution.fetch(fedora, print)
    assert raised.value.next_step.startswith("Install containerd, containernetworking-plugins,")


@pytest.mark.skipif(not shutil.which("apt-get"), reason="needs apt")
def test_an_unsigned_mirror_is_refused_and_the_hosts_hooks_do_not_run(tmp_path, monkeypatch):
    suite = tmp_path / "debian/dists/trixie"
    suite.mkdir(parents=True)
    (suite / "Release").write_text("Suite: trixie\n")
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/sources.list").write_text(f"deb file:{tmp_path}/debian bookworm main\n")
    (tmp_path / "host.conf").write_text(
        f'Dir::Etc "{tmp_path}/etc"; Acquire::AllowInsecureRepositories "true";\n'
        f'APT::Update::Pre-Invoke {{ "touch {tmp_path}/hooked"; }};\n'
    )
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "host.conf"))
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: DEBIAN)
    with pytest.raises(GpuyardError, match="trixie Release' is not signed"):
        apt.unpack(["containerd"], tmp_path / "scratch", print)
    assert not (tmp_path / "hooked").exists()
