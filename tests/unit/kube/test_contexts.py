import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.kube import contexts, kubeconfig

CLUSTER, USER = {"server": "https://127.0.0.1:2"}, {"token": "new"}
MINE = """\
# Mine, by hand.
apiVersion: v1
clusters:
  - name: prod   # careful
    cluster: {server: "https://127.0.0.1:1"}
# The contexts.
contexts:
- context:
    cluster: prod
  name: prod

current-context: prod
users: null
"""


def use(path, cluster=CLUSTER):
    contexts.File(path).use("new", cluster, USER)
    assert contexts.File(path).has("new", cluster, USER)
    assert kubeconfig.load(path).server == cluster["server"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_other_entries_stay_and_a_second_use_replaces_the_first(tmp_path, encoding):
    path = tmp_path / "config"
    path.write_bytes(MINE.encode(encoding))
    use(path)
    use(path, {"server": "https://127.0.0.1:3"})
    assert [each["name"] for each in kubeconfig.read(path)["clusters"]] == ["prod", "new"]
    assert kubeconfig.load(path, "prod").server == "https://127.0.0.1:1"


def test_a_string_that_kubectl_would_read_as_a_number_or_a_boolean_stays_a_string(tmp_path):
    path = tmp_path / "config"
    path.write_text('users: [{name: "y", user: {token: "1e3"}}, {name: "089"}]')
    use(path)
    assert kubeconfig.read(path)["users"][:2] == [
        {"name": "y", "user": {"token": "1e3"}},
        {"name": "089"},
    ]


def test_a_new_file_is_private_and_a_linked_one_keeps_its_link_and_mode(tmp_path):
    real, link = tmp_path / "kube" / "config", tmp_path / "link"
    use(real)
    assert real.stat().st_mode & 0o777 == 0o600
    real.chmod(0o640)
    link.symlink_to(real)
    use(link, {"server": "https://127.0.0.1:3"})
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)


@given(
    st.lists(st.text("ab1.:#- é\n", max_size=5), max_size=2),
    st.sampled_from([None, True, False, "json"]),
    st.sampled_from([None, '"', "|"]),
)
def test_nothing_is_lost_in_any_style(tmp_path_factory, names, flow, quotes):
    users = [{"name": name, "user": {"token": f"{name}\n"}} for name in names]
    config = {"users": users, "preferences": {"colors": "on"}}
    text = yaml.safe_dump(config, default_flow_style=flow, default_style=quotes)
    path = tmp_path_factory.mktemp("kube") / "config"
    path.write_text(json.dumps(config, ensure_ascii=True) if flow == "json" else text)
    before = yaml.safe_load(path.read_text())
    use(path)
    after = yaml.safe_load(path.read_text())
    assert (after["users"][:-1], after["preferences"]) == (before["users"], before["preferences"])
