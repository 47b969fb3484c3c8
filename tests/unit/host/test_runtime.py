"""Reading the container runtime's setup, on scratch machines with a made-up /proc."""

import os
import random
import re
import time

import pytest

from gpuyard.api.gpunode import HostStatus
from gpuyard.diagnose.doctor import runtime as doctor
from gpuyard.host.features import with_runtime
from gpuyard.host.root import Root
from gpuyard.host.runtime.reader import VISIBLE_DEVICES_SETTING, RuntimeReader

MAIN, DROP_IN = "/etc/containerd/config.toml", "/etc/containerd/conf.d/99.toml"
CRIO, CRIO_DROP_IN = "/etc/crio/crio.conf", "/etc/crio/crio.conf.d/99-nvidia.toml"
TOOLKIT = "/etc/nvidia-container-runtime/config.toml"
V2 = 'version = 2\n[plugins."io.containerd.grpc.v1.cri"]\n'
V3 = "version = 3\n[plugins.'io.containerd.cri.v1.runtime']\n"
IMPORTS = 'imports = ["conf.d/*.toml"]\n'
ON, OFF = "enable_cdi = true\n", "enable_cdi = false\n"
NO_CRI = 'disabled_plugins = ["io.containerd.grpc.v1.cri"]\n'
NVIDIA = 'containerd.default_runtime_name = "nvidia"\n'
RUNC = 'containerd.default_runtime_name = "runc"\n'
OLD, NEW = "containerd://1.7.27", "containerd://2.1.4"


def write(root, files):
    for name, text in files.items():
        file = root / name.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


def start(root, command, pid=10, *, comm=None, ago=-60, program=None, status="NSpid:\t1\nUid:\t0"):
    ticks = int((time.clock_gettime(time.CLOCK_BOOTTIME) - ago) * os.sysconf("SC_CLK_TCK"))
    name = comm or command.split()[0]
    stat = f"{pid} ({name}) S {'0 ' * 18}{ticks} 0"
    files = {"comm": name, "cmdline": command.replace(" ", "\0"), "stat": stat, "status": status}
    write(root, {f"/proc/{pid}/{file}": text for file, text in files.items()})
    if program:
        (root / f"proc/{pid}/exe").symlink_to(program)


def read(root, version, files):
    write(root, files)
    start(root, "crio" if version.startswith("cri-o") else "containerd")
    return RuntimeReader(Root(root)).read(version)


@pytest.mark.parametrize(
    ("version", "files", "cdi"),
    [
        ("containerd://1.6.33", {MAIN: V2 + ON}, "unsupported"),
        ("containerd://1.7.1", {MAIN: V2 + ON}, "unsupported"),
        (OLD, {}, "off"),
        (OLD, {MAIN: V2 + ON}, "on"),
        (OLD, {MAIN: "\ufeff" + (V2 + ON).replace("\n", "\r\n")}, "on"),
        (OLD, {MAIN: "[plugins.cri]\n" + ON}, "on"),
        (OLD, {MAIN: V2.removeprefix("version = 2") + ON}, "off"),
        (OLD, {MAIN: IMPORTS + V2, DROP_IN: V2 + ON}, "on"),
        (OLD, {MAIN: V2, DROP_IN: V2 + ON}, "off"),
        (OLD, {MAIN: IMPORTS + V2 + ON, DROP_IN: V2 + RUNC}, "off"),
        (NEW, {MAIN: IMPORTS + V2 + OFF, DROP_IN: V2 + RUNC}, "off"),
        (NEW, {MAIN: IMPORTS + V3 + OFF, DROP_IN: V2 + ON}, "on"),
        (NEW, {MAIN: 'imports = ["config.toml"]\n' + V3}, "on"),
        ("containerd://v2.0.0-k3s1", {}, "on"),
        (NEW, {MAIN: V2 + OFF}, "off"),
        (NEW, {MAIN: V3 + OFF}, "off"),
        (NEW, {MAIN: V2.replace("= 2", "= 3") + OFF}, "on"),
        (NEW, {MAIN: V3 + 'cdi_spec_dirs = ["/etc/cdi"]'}, "off"),
        (NEW, {MAIN: V3 + 'cdi_spec_dirs = ["/run/cdi/"]'}, "on"),
        (NEW, {MAIN: "not [toml"}, "unknown"),
        ("cri-o://1.33.2", {}, "on"),
        ("cri-o://1.33.2", {CRIO_DROP_IN: "crio.runtime.cdi_spec_dirs = ['/etc/cdi']"}, "off"),
        ("docker://28.2.2", {MAIN: V2 + ON}, "unknown"),
    ],
)
def test_cdi_is_read_by_the_rules_of_the_runtimes_release(tmp_path, version, files, cdi):
    assert read(tmp_path, version, files).cdi == cdi


@pytest.mark.parametrize(
    ("command", "program", "file"),
    [
        ("containerd --config /etc/cri/containerd.toml", None, "/etc/cri/containerd.toml"),
        ("containerd --config=/var/snap/x/containerd.toml", None, "/var/snap/x/containerd.toml"),
        ("containerd -c /srv/rke2/config.toml -a /run/k3s/c.sock", None, "/srv/rke2/config.toml"),
        ("containerd ", "/srv/k3s/data/0f/bin/k3s", "/srv/k3s/agent/etc/containerd/config.toml"),
    ],
)
def test_the_config_is_that_of_the_containerd_that_serves_pods(tmp_path, command, program, file):
    write(tmp_path, {MAIN: V2 + ON, "/system.toml": NO_CRI, "/kind.toml": V2 + ON, file: V2 + OFF})
    start(tmp_path, "containerd", 1)
    start(tmp_path, "containerd -c /system.toml", 2)
    start(tmp_path, "containerd -c /kind.toml", 3, status="Uid:\t0\nNSpid:\t3\t1")
    start(tmp_path, "containerd -c /kind.toml", 4, status="Uid:\t1000\nNSpid:\t4")
    start(tmp_path, command, 5, program=program)
    status = RuntimeReader(Root(tmp_path)).read(NEW)
    assert (status.config_file, status.cdi) == (file, "off")


def test_the_shims_of_pods_settle_which_containerd_serves_them(tmp_path):
    write(tmp_path, {MAIN: V2 + OFF, "/other.toml": V2 + ON})
    start(tmp_path, "containerd -c /other.toml -a /run/other.sock", 1)
    start(tmp_path, "containerd", 2)
    shim = "shim -namespace k8s.io -address /run/containerd/containerd.sock"
    start(tmp_path, shim, 3, comm="containerd-shim")
    assert RuntimeReader(Root(tmp_path)).read(NEW).config_file == MAIN


def test_an_edit_counts_only_once_the_runtime_has_restarted(tmp_path):
    write(tmp_path, {MAIN: V2 + ON})
    start(tmp_path, "containerd", ago=1)
    reader = RuntimeReader(Root(tmp_path))
    assert reader.read(OLD).cdi == "awaiting-restart"
    start(tmp_path, "containerd")
    assert reader.read(OLD).cdi == "on"
    write(tmp_path, {MAIN: V2 + OFF})
    assert reader.read(OLD).cdi == "on"
    start(tmp_path, "containerd", ago=-120)
    assert reader.read(OLD).cdi == "off"


@pytest.mark.parametrize(
    ("names", "cdi"),
    [("github.com/containerd/containerd/v2", "on"), ('toml:"enable_cdi"', "off"), ("", "unknown")],
)
def test_with_no_node_the_release_comes_from_the_program(tmp_path, names, cdi):
    write(tmp_path, {"/containerd": names})
    start(tmp_path, "containerd", program=tmp_path / "containerd")
    assert RuntimeReader(Root(tmp_path)).read().cdi == cdi


@pytest.mark.parametrize(
    ("version", "files", "handlers", "default"),
    [
        (NEW, {}, ("runc",), "runc"),
        (OLD, {MAIN: V2 + NVIDIA + "containerd.runtimes.nvidia = {}"}, ("nvidia",), "nvidia"),
        ("cri-o://1.30.4", {}, ("runc",), "runc"),
        ("cri-o://1.33.2", {CRIO: "[crio.runtime.runtimes.kata]"}, ("crun", "kata"), "crun"),
    ],
)
def test_handlers_are_reported(tmp_path, version, files, handlers, default):
    status = read(tmp_path, version, files)
    assert (status.handlers, status.default_handler) == (handlers, default)


OPERATOR = "/usr/local/nvidia/toolkit"
WRAPPED = f"options.BinaryName = '{OPERATOR}/nvidia-container-runtime'"
OPERATORS_TOOLKIT = f"{OPERATOR}/.config/nvidia-container-runtime/config.toml"


@pytest.mark.parametrize(
    ("version", "files", "blamed"),
    [
        (NEW, {}, ()),
        (NEW, {MAIN: f"{V2}{RUNC}containerd.runtimes.nvidia.{WRAPPED}"}, ()),
        (NEW, {MAIN: f"{V2}containerd.runtimes.runc.{WRAPPED}"}, (MAIN, TOOLKIT)),
        (
            NEW,
            {MAIN: f"{V3}{NVIDIA}containerd.runtimes.nvidia.{WRAPPED}", OPERATORS_TOOLKIT: ""},
            (MAIN, OPERATORS_TOOLKIT),
        ),
        (NEW, {MAIN: IMPORTS + V2 + NVIDIA, DROP_IN: V2 + RUNC}, ()),
        (NEW, {MAIN: IMPORTS + V2 + RUNC, DROP_IN: V2 + NVIDIA}, (DROP_IN, TOOLKIT)),
        (NEW, {MAIN: V2 + NVIDIA, TOOLKIT: f"{VISIBLE_DEVICES_SETTING} = false"}, ()),
        (
            "cri-o://1.33.2",
            {CRIO_DROP_IN: 'crio.runtime.default_runtime = "nvidia"'},
            (CRIO_DROP_IN, TOOLKIT),
        ),
    ],
)
def test_doctor_fails_only_for_a_default_runtime_that_gives_gpus_away(
    tmp_path, version, files, blamed
):
    found = list(doctor.examine(with_runtime(HostStatus(), read(tmp_path, version, files))))
    assert [(f.reason, f.problem) for f in found] == [("NvidiaDefaultRuntime", True)] * bool(blamed)
    for finding in found:
        assert blamed[0] in finding.message
        assert blamed[1] in finding.next_step


@pytest.mark.parametrize(
    ("version", "files"),
    [
        (OLD, {MAIN: V2}),
        (OLD, {MAIN: IMPORTS + V2 + ON, DROP_IN: V2 + RUNC}),
        (NEW, {MAIN: V3 + OFF}),
        (NEW, {MAIN: V3 + "cdi_spec_dirs = ['/srv/cdi']"}),
    ],
)
def test_doctors_lines_turn_cdi_on(tmp_path, version, files):
    host = with_runtime(HostStatus(), read(tmp_path, version, files))
    (finding,) = doctor.examine(host)
    assert (finding.reason, finding.problem) == ("CdiOff", False)
    assert [each.problem for each in doctor.examine(host, requested="cdi")] == [True]
    assert list(doctor.examine(host, requested="mounts")) == []
    *lines, table = re.findall(r"`(.+?)`", finding.next_step)
    (file,) = re.findall(r" in (\S+),", finding.next_step)
    above = files[file].partition("[plugins")[0]
    assert read(tmp_path, version, {file: above + "\n".join([table, *lines])}).cdi == "on"


def test_settings_of_the_wrong_type_are_survived(tmp_path):
    chance = random.Random(1)
    keys = ["enable_cdi", "cdi_spec_dirs", "containerd", "containerd.runtimes.runc.options"]
    values = ["1", "true", "'x'", "[1, 'a']", "{}", "{ runtimes = 3, BinaryName = [] }"]
    for _ in range(100):
        top = f"{chance.choice(['imports', 'grpc', 'disabled_plugins'])} = {chance.choice(values)}"
        text = f"{top}\n{V3}{chance.choice(keys)} = {chance.choice(values)}"
        assert read(tmp_path, NEW, {MAIN: text}).default_handler == "runc"
