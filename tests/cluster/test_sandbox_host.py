"""However a sandbox ends, and whatever the host is like, the host is afterwards as it was."""

import json
import os
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from gpuyard.sandbox import cache
from gpuyard.sandbox.cluster import Sandbox, cgroups, linux, state
from gpuyard.sandbox.cluster.waiting import wait
from gpuyard.sandbox.images import BUSYBOX

GPUYARD = str(Path(sys.executable).with_name("gpuyard"))
SYSCTLS = (
    *("vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops"),
    *("kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes", "net/ipv4/ip_forward"),
    "kernel/hostname",
)


def processes_of(name):
    found = []
    for file in Path("/proc").glob("[0-9]*/cgroup"):
        with suppress(OSError):
            # A zombie is still listed in its cgroup, but has no command line.
            if name in file.read_text() and file.with_name("cmdline").read_bytes():
                found.append(file.with_name("comm").read_text().strip())
    return found


def host(name, home):
    """What a sandbox could change, leaving out what belongs to other sandboxes."""
    return {
        "sysctls": {each: Path("/proc/sys", each).read_text() for each in SYSCTLS},
        "mounts": [each for each in linux.mount_table() if name in f"{each.root} {each.point}"],
        "cgroups": [
            path
            for group in cgroups.own()
            for pattern in (f"*{name}*", "k8s.io", "kubepods*")
            for top in (group.directory, group.hierarchy)
            for path in Path(top).glob(pattern)
        ],
        "processes": processes_of(name),
        "state": (state.home() / name).exists(),
        "home": {path: path.is_file() and path.read_text() for path in home.rglob("*")},
    }


@pytest.fixture
def name(tmp_path, monkeypatch):
    """A name for a sandbox, of which the test must leave no trace."""
    name, home = f"test-{secrets.token_hex(4)}", tmp_path / "home"
    (home / ".kube").mkdir(parents=True)
    (home / ".kube/config").write_text("# mine\n")
    monkeypatch.setenv("GPUYARD_CACHE", str(cache.directory()))
    monkeypatch.setenv("HOME", str(home))
    if state.home().name.startswith("gpuyard-tests-"):  # These tests cover the default, on disk.
        monkeypatch.delenv("GPUYARD_SANDBOX_DIR")
    before = host(name, home)
    yield name
    after = host(name, home)
    subprocess.run(command("down", name), capture_output=True)
    assert after == before


def command(verb, name, *args):
    return [GPUYARD, "sandbox", verb, "--name", name, *args]


def up(name, *args):
    binaries = os.environ.get("GPUYARD_BINARIES")
    return command("up", name, *args, *(["--binaries", binaries] if binaries else []))


def run(argv):
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def start_up_until(name, program):
    """Starts `up`, which would go on to install, and returns as soon as `program` runs."""
    starting = subprocess.Popen(
        up(name),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait(program, lambda: starting.poll() is not None or program in processes_of(name), str)
    assert starting.poll() is None
    return starting


def test_up_gives_gpus_and_down_takes_everything_away(name, control_plane):
    run(up(name, "--node", "a=t4:1+l4:2", "--node", "b=none"))
    sandbox = Sandbox.open(name)
    gpus = r"-ojsonpath={.items[*].status.allocatable.nvidia\.com/gpu}"
    assert sandbox.kubectl("get", "nodes", gpus).stdout == "3"

    agent = ["get", "pods", "-ngpuyard-system", "--field-selector=spec.nodeName=a", "-oname"]
    agent.append("-lapp.kubernetes.io/name=gpuyard-agent")
    (old,) = sandbox.kubectl(*agent).stdout.split()
    run(command("restart", name, "a", "agent"))
    (new,) = sandbox.kubectl(*agent).stdout.split()
    assert new != old

    run(command("down", name))
    assert "no sandbox named" in run(command("down", name))
    assert control_plane.kubectl("get", "--raw", "/readyz").stdout == "ok"


@pytest.mark.slow
def test_ctrl_c_during_up_cleans_up(name):
    starting = start_up_until(name, "kubelet")
    os.killpg(starting.pid, signal.SIGINT)
    assert starting.wait() == 1


@pytest.mark.slow
@pytest.mark.parametrize("program", ["etcd", "containerd"])
def test_down_cleans_up_after_up_was_killed(name, program):
    starting = start_up_until(name, program)
    starting.kill()
    starting.wait()
    assert processes_of(name)
    run(command("down", name))


@pytest.mark.slow
def test_down_cleans_up_after_the_first_process_was_killed(name):
    run(up(name, "--no-install"))
    sandbox = Sandbox.open(name)
    sandbox.kubectl("run", "sleeper", f"--image={BUSYBOX}", "--", "sleep", "1000")
    sandbox.kubectl("wait", "--for=condition=Ready", "pod/sleeper", "--timeout=120s")
    first = json.loads((state.home() / name / "process.json").read_text())
    os.kill(first["pid"], signal.SIGKILL)
    wait("every process to end", lambda: not processes_of(name), lambda: str(processes_of(name)))

    result = subprocess.run(command("exec", name, "true"), capture_output=True, text=True)
    assert (result.returncode, "is not running" in result.stderr) == (1, True)
    run(command("down", name))


@pytest.mark.slow
def test_pods_run_on_cgroup_v2_with_state_on_a_nodev_overlay(name, tmp_path):
    unified = [each.point for each in linux.mount_table() if each.type == "cgroup2"]
    if not unified:
        pytest.skip("this machine has not mounted cgroup v2")
    script = f"""
        cd {tmp_path}; mkdir v2 disk state
        mount --bind {unified[0]} v2; umount --lazy /sys/fs/cgroup; mount --move v2 /sys/fs/cgroup
        mount -t tmpfs none disk; mkdir disk/lower disk/upper disk/work
        mount -t overlay -o nodev,lowerdir=disk/lower,upperdir=disk/upper,workdir=disk/work x state
        export GPUYARD_SANDBOX_DIR=$PWD/state
        sandbox() {{ verb=$1; shift; {GPUYARD} sandbox $verb --name {name} "$@"; }}
        trap 'sandbox down' EXIT
        "$@" >&2
        sandbox exec kubectl run probe --image={BUSYBOX} -- sleep 1000 >&2
        sandbox exec kubectl wait --for=condition=Ready pod/probe --timeout=120s >&2
        sandbox exec kubectl exec probe -- cat /sys/fs/cgroup/cgroup.type
        sandbox reboot gpu-1
    """
    output = run(["unshare", "--mount", "sh", "-ec", script, "sh", *up(name, "--no-install")])
    assert output == f"domain\nRebooted node gpu-1.\nSandbox {name} is gone.\n"


@pytest.mark.slow
def test_nothing_is_deleted_through_a_mount(tmp_path):
    kept, mounted = tmp_path / "kept", tmp_path / "state/old/nodes/data"
    for directory in (kept, mounted):
        directory.mkdir(parents=True)
    (kept / "file").touch()
    record = state.Record(cgroups=[], port=0, programs="", mounts=[], image="", archives=[])
    state.save(tmp_path / "state/old/sandbox.json", record)
    script = f'mount --bind {kept} {mounted}; GPUYARD_SANDBOX_DIR={tmp_path}/state "$@"'
    argv = ["unshare", "--mount", "sh", "-ec", script, "sh", *command("down", "old")]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert f"something is mounted at {mounted}" in result.stderr
    assert (kept / "file").exists()
