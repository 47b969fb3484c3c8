"""Login programs, run as real child processes from a kubeconfig."""

import asyncio
import base64
import json
import os
from datetime import timedelta

import pytest

from gpuyard.kube import exec_plugin, kubeconfig
from gpuyard.kube.errors import KubeError
from gpuyard.kube.exec_plugin import ExecConfig
from gpuyard.runtime.clock import Clock
from tests.unit.kube.scripted import until

pytestmark = pytest.mark.integration

V1 = "client.authentication.k8s.io/v1"
# Its token is $WORD and the number of its runs. It leaves what it was given beside itself.
PLUGIN = """#!/bin/sh
cd "$(dirname "$0")"
printf %s "$KUBERNETES_EXEC_INFO" > info
readlink /proc/self/fd/0 > stdin
printf x >> runs
echo "Enter the code 1234." >&2
printf '{"apiVersion": "%s", "status": {"token": "%s"%s}}' "$1" "$WORD$(cat runs)" "$2"
"""


class SteppedClock(Clock):
    ahead = 0

    def time(self):
        return super().time() + self.ahead


@pytest.fixture
def clock():
    return SteppedClock()


@pytest.fixture
def connect(tmp_path, clock):
    (tmp_path / "plugin").write_text(PLUGIN)
    (tmp_path / "plugin").chmod(0o700)

    def connect(*, version=V1, expiry=None, cluster=(), user=(), **settings):
        more = f', "expirationTimestamp": "{expiry.isoformat()}"' if expiry else ""
        plugin = {"apiVersion": version, "command": "./plugin", "args": [version, more]}
        plugin |= {"env": [{"name": "WORD", "value": "run-"}], **settings}
        server = {"server": "https://a.invalid", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "a", "cluster": server | dict(cluster)}],
            "users": [{"name": "a", "user": {"exec": plugin, **dict(user)}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        return kubeconfig.load(tmp_path / "config", "a", clock=clock)

    return connect


@pytest.fixture
def terminal():
    """Makes standard input a terminal, and gives its name."""
    saved, (master, slave) = os.dup(0), os.openpty()
    os.dup2(slave, 0)
    yield os.ttyname(slave)
    os.dup2(saved, 0)
    for descriptor in (saved, master, slave):
        os.close(descriptor)


async def token(connection, refused=False):
    return (await connection.credentials(refused)).token


@pytest.mark.parametrize("version", [V1, f"{V1}beta1"])
async def test_runs_again_only_on_expiry_or_refusal(connect, clock, version):
    connection = connect(version=version, expiry=clock.now() + timedelta(hours=1))
    assert await token(connection) == "run-x"
    clock.ahead = 3000
    assert await token(connection) == "run-x"
    assert await token(connection, refused=True) == "run-xx"
    clock.ahead = 3601
    assert await token(connection) == "run-xxx"


async def test_credentials_with_no_expiry_last_until_refused_and_refusals_share_a_run(
    connect, clock
):
    connection = connect()
    await token(connection)
    clock.ahead = 10**6
    assert await token(connection) == "run-x"
    renewed = await asyncio.gather(*(token(connection, refused=True) for _ in range(3)))
    assert renewed == ["run-xx"] * 3


async def test_a_prompt_reaches_the_user_and_the_token_does_not(connect, capfd):
    await token(connect())
    assert capfd.readouterr() == ("", "Enter the code 1234.\n")


@pytest.mark.parametrize(
    ("mode", "interactive"), [("", True), ("IfAvailable", True), ("Always", True), ("Never", False)]
)
async def test_gets_the_terminal_unless_it_never_wants_it(
    connect, tmp_path, terminal, mode, interactive
):
    await token(connect(interactiveMode=mode))
    info = {"apiVersion": V1, "kind": "ExecCredential", "spec": {"interactive": interactive}}
    assert json.loads((tmp_path / "info").read_text()) == info
    assert (tmp_path / "stdin").read_text().strip() == (terminal if interactive else os.devnull)


async def test_is_told_of_the_cluster_if_it_asks(connect, tmp_path):
    (tmp_path / "ca.crt").write_text("authority")
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "b"}}
    cluster = {"certificate-authority": "ca.crt", "extensions": [extension]}
    await token(connect(provideClusterInfo=True, cluster=cluster))
    assert json.loads((tmp_path / "info").read_text())["spec"]["cluster"] == {
        "server": "https://a.invalid",
        "insecure-skip-tls-verify": True,
        "certificate-authority-data": base64.b64encode(b"authority").decode(),
        "config": {"audience": "b"},
    }


async def test_does_not_run_for_a_user_who_has_a_token(connect, tmp_path):
    assert await token(connect(user={"token": "static"})) == "static"
    assert not (tmp_path / "runs").exists()


def printing(**credential):
    return {"command": "echo", "args": [json.dumps({"apiVersion": V1, **credential})]}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"command": "no-such-login", "installHint": "Get it here."}, "no-such-login.*Get it here"),
        ({"command": "a\0"}, "cannot be started"),
        ({"command": "sh", "args": ["-c", "exit 3"]}, "exit status 3"),
        ({"command": "echo", "args": ["hunter2"]}, "no ExecCredential"),
        ({"interactiveMode": "Always"}, "not a terminal"),
        (printing(), "`status`"),
        (printing(status={}), "neither"),
        (printing(status={"clientKeyData": "hunter2"}), "not both"),
        (printing(status={"token": "hunter2", "expirationTimestamp": "soon"}), "expirationTime"),
        (printing(apiVersion=f"{V1}beta1", status={"token": "hunter2"}), "v1beta1"),
    ],
)
async def test_says_why_a_login_failed_and_shows_no_secret(connect, settings, cause):
    with pytest.raises(KubeError, match=f"context 'a' of .*{cause}") as caught:
        await token(connect(**settings))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
async def test_a_login_that_hangs_is_ended(tmp_path, ending):
    pid = tmp_path / "pid"
    config = ExecConfig(V1, "sh", ["-c", 'echo $$ > "$0"; exec sleep 3600', str(pid)])
    task = asyncio.create_task(
        exec_plugin.run(config, {}, timeout=1 if ending == "timeout" else 90)
    )
    await until(lambda: pid.exists() and pid.read_text())
    if ending == "cancel":
        task.cancel()
    with pytest.raises(KubeError if ending == "timeout" else asyncio.CancelledError):
        await task
    await until(lambda: not os.path.exists(f"/proc/{int(pid.read_text())}"))
