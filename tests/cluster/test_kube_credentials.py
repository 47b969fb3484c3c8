"""Each way of logging in, against a real API server's TLS and authentication."""

import asyncio
import json
import sys
from base64 import b64decode
from urllib.parse import urlsplit

import pytest
import yaml

from gpuyard.kube import connection, errors, kinds, kubeconfig
from gpuyard.kube.client import Client
from gpuyard.kube.objects import MetadataOnly


@pytest.fixture(scope="module")
def admin(control_plane):
    """The cluster's settings, and its administrator's."""
    config = yaml.safe_load(control_plane.kubeconfig.read_text())
    return config["clusters"][0]["cluster"], config["users"][0]["user"]


@pytest.fixture
def load(admin, tmp_path):
    def load(user=None, **changes):
        cluster = admin[0] | {name.replace("_", "-"): value for name, value in changes.items()}
        config = {
            "clusters": [{"name": "x", "cluster": cluster}],
            "users": [{"name": "x", "user": user or admin[1]}],
            "contexts": [{"name": "x", "context": {"cluster": "x", "user": "x"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        return kubeconfig.load(tmp_path / "config", "x")

    return load


async def read(connection):
    async with Client(connection) as client:
        return (await client.get(kinds.NAMESPACE, "default", MetadataOnly)).metadata.name


def plugin(**status):
    version = "client.authentication.k8s.io/v1"
    answer = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
    args = ["-c", "import sys; print(sys.argv[1])", answer]
    return {"exec": {"apiVersion": version, "command": sys.executable, "args": args}}


async def test_a_plugin_may_give_a_certificate(admin, load):
    cert, key = (b64decode(admin[1][f"client-{it}-data"]).decode() for it in ("certificate", "key"))
    assert await read(load(plugin(clientCertificateData=cert, clientKeyData=key))) == "default"


async def test_a_plugin_may_give_a_token(control_plane, load):
    token = control_plane.kubectl("create", "token", "default").stdout.strip()
    with pytest.raises(errors.Forbidden, match=r"serviceaccount:default:default.*auth can-i"):
        await read(load(plugin(token=token)))


async def test_a_bad_token_asks_for_a_new_login(load):
    with pytest.raises(errors.Unauthorized, match="log in to the cluster again"):
        await read(load({"token": "expired"}))


async def test_checks_the_certificate_against_the_server_name(load):
    assert await read(load(tls_server_name="kubernetes.default")) == "default"
    with pytest.raises(errors.Unreachable, match=r"not trusted.*other\.invalid"):
        await read(load(tls_server_name="other.invalid"))


async def test_trusts_an_unknown_authority_only_when_told_to(load):
    with pytest.raises(errors.Unreachable, match=r"not trusted.*certificate authority"):
        await read(load(certificate_authority_data=None))
    assert await read(load(certificate_authority_data=None, insecure_skip_tls_verify=True))


async def test_goes_through_the_proxy(admin, load):
    api, asked = urlsplit(admin[0]["server"]), []

    async def copy(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        asked.append((await reader.readuntil(b"\r\n\r\n")).decode().split()[:2])
        far_reader, far_writer = await asyncio.open_connection(api.hostname, api.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(
            copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True
        )

    async with await asyncio.start_server(tunnel, "127.0.0.1") as proxy:
        url = f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        assert await read(load(proxy_url=url)) == "default"
    assert asked == [["CONNECT", api.netloc]]


async def test_a_pod_picks_up_its_rotated_token(control_plane, admin, tmp_path, monkeypatch):
    api = urlsplit(admin[0]["server"])
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", api.hostname)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api.port))
    monkeypatch.setattr(connection, "_SERVICE_ACCOUNT", tmp_path)
    (tmp_path / "ca.crt").write_bytes(b64decode(admin[0]["certificate-authority-data"]))
    (tmp_path / "token").write_text("expired")
    async with Client(connection.Connection.in_cluster()) as client:
        with pytest.raises(errors.Unauthorized):
            await client.version()
        (tmp_path / "token").write_text(control_plane.kubectl("create", "token", "default").stdout)
        assert (await client.version()).startswith("v1.")
