import json
import os
import tempfile

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpuyard.kube import kubeconfig
from gpuyard.kube.errors import KubeError


def config(name="a", user=None, **cluster):
    cluster = {"server": f"https://{name}.invalid", "insecure-skip-tls-verify": True} | cluster
    return {
        "current-context": name,
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user or {"token": "secret"}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
    }


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name == "KUBECONFIG" or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def save(tmp_path):
    def save(content, name="config"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else yaml.dump(content).encode())
        return path

    return save


async def token(connection, refused=False):
    return (await connection.credentials(refused)).token


def test_falls_back_to_the_file_in_the_home_directory(save):
    save(config("home"), ".kube/config")
    assert kubeconfig.load().server == "https://home.invalid"


def test_the_first_file_to_set_something_wins(save, monkeypatch, tmp_path):
    second = config("b")
    second["clusters"] += config("a", server="https://shadowed.invalid")["clusters"]
    paths = [tmp_path / "absent", save(b"", "empty"), save(config("a"), "1"), save(second, "2")]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
    assert kubeconfig.load().server == "https://a.invalid"
    assert kubeconfig.load(context="b").server == "https://b.invalid"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_reads_a_file_as_windows_saves_it(save, encoding):
    text = f"# größe\n---\n{yaml.dump(config())}---\n".replace("\n", "\r\n")
    connection = kubeconfig.load(save(text.encode(encoding)))
    assert (connection.server, await token(connection)) == ("https://a.invalid", "secret")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty or has no current context"),
        (b"users:\n- token: hunter2: x\n", "config:2: this is not YAML"),
        (b"just words", "malformed: Expected `object`"),
        (b"\xff\x00\x01", "not UTF-8"),
        (b"users:\n- user: {token: !!bool hunter2}", "config:2: the tag .* is not supported"),
        (b"clusters: 3", r"malformed: .* `\$.clusters`"),
        pytest.param(b"- " * 5000, "nested over 50 deep", id="deep"),
        pytest.param(b"#" * (17 << 20), "larger than 16 MiB", id="large"),
        (config() | {"current-context": "b"}, "no context 'b'. It has: a."),
        (config() | {"clusters": None}, "no cluster 'a'"),
        (config() | {"users": []}, "no user 'a'"),
        (config(server=None), r"cluster 'a' .* `\$.server`"),
        (config(server="https://a.invalid:port"), "server that is not an http or https URL"),
        (config(**{"proxy-url": "socks5://a.invalid"}), "proxy that is not an http or https URL"),
        (config(user={"client-key-data": 3}), r"user 'a' .* `\$.client-key-data`"),
        (config(user={"exec": {"apiVersion": "v1"}}), "user 'a' .* `command`"),
        (config(user={"token": "hunter2", "as": "reader"}), "uses `as`"),
        (config(user={"auth-provider": {"name": "gcp"}}), "uses `auth-provider`"),
    ],
)
def test_says_what_is_wrong_with_a_file(save, content, cause):
    path = save(content)
    with pytest.raises(KubeError, match=cause) as caught:
        kubeconfig.load(path)
    assert str(path) in caught.value.message
    assert caught.value.next_step
    assert "hunter2" not in str(caught.value)


def test_names_a_missing_file(tmp_path):
    with pytest.raises(KubeError, match=r"kubeconfig .*absent: No such file.*--kubeconfig"):
        kubeconfig.load(tmp_path / "absent")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (config(user={"client-certificate": "absent.crt"}), "absent.crt"),
        (config(user={"client-certificate-data": "aGk="}), "Cannot load the client certificate"),
        (config(user={"client-key-data": "a"}), "`client-key-data` is not base64"),
    ],
)
async def test_says_why_there_are_no_credentials(save, caplog, content, cause):
    with pytest.raises(KubeError, match=f"context 'a' of .*{cause}"):
        await token(kubeconfig.load(save(content)))
    assert not caplog.text


async def test_leaves_no_embedded_key_on_disk(save, monkeypatch, tmp_path):
    path = save(config(user={"client-certificate-data": "aGk=", "client-key-data": "aGk="}))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(KubeError, match=f"with the key {tmp_path}"):
        await token(kubeconfig.load(path))
    assert list(tmp_path.iterdir()) == [path]


async def test_rereads_a_token_file_that_lies_beside_the_kubeconfig(save):
    save(b"first\r\n", "sub/token")
    connection = kubeconfig.load(save(config(user={"tokenFile": "token"}), "sub/config"))
    assert await token(connection) == "first"
    save(b"second", "sub/token")
    assert await token(connection) == "second"


async def test_sends_no_token_without_tls(save):
    assert await token(kubeconfig.load(save(config(server="http://a.invalid")))) == ""


@pytest.mark.parametrize(
    ("host", "proxy"),
    [
        ("far.invalid", "http://proxy.invalid:3128"),
        ("api.near.invalid", None),
        ("192.0.2.7:6443", None),
        ("127.0.0.1:6443", None),
        ("localhost", None),
    ],
)
def test_follows_the_proxy_variables(save, monkeypatch, host, proxy):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", ".near.invalid, 192.0.2.0/24")
    assert kubeconfig.load(save(config(server=f"https://{host}"))).proxy == proxy


junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("a:/[@\0 "),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("command"), inner),
)
keys = ["server", "proxy-url", "certificate-authority", "exec", "tokenFile", "auth-provider"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(st.sampled_from(keys), junk)
def test_any_value_loads_or_is_explained(save, key, value):
    path = save(json.dumps(config(user={key: value}, **{key: value})).encode())
    try:
        outcome = kubeconfig.load(path).server
    except KubeError as error:
        outcome = error.message
    assert outcome == "https://a.invalid" or str(path) in outcome
