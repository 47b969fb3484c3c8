import pytest

from gpuyard.api.policy import LayoutEntry
from gpuyard.errors import GpuyardError
from gpuyard.nvidia import mig_parted


def config(entries):
    return f"{{version: v1, mig-configs: {{a: [{entries}]}}}}"


def layouts(read, text):
    read(a=text)
    return mig_parted.read("a.yaml")


def test_a_config_reads_the_same_bare_and_in_a_config_map(read):
    bare = config(
        "{devices: [1], mig-enabled: yes, mig-devices: {1c.3g.20gb: 3, 1g.5gb+me: 1},"
        " device-filter: '0x20B010DE:0x134F10DE'}"
    )
    entry = LayoutEntry(
        devices=(1,),
        mig_enabled=True,
        mig_devices={"1c.3g.20gb": 3, "1g.5gb+me": 1},
        device_filter="0x20B010DE:0x134F10DE",
    )
    wrapped = f"kind: ConfigMap\ndata:\n  config.yaml: |\n    {bare}"
    assert layouts(read, bare) == layouts(read, wrapped) == {"a": (entry,)}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (config(""), "the list is empty"),
        (config("{devices: all}"), "mig-enabled: missing"),
        (config("{devices: all, mig-enabled: true}"), "mig-devices: missing"),
        (config("{devices: all, mig-enabled: false, mig-devices: {1g.5gb: 1}}"), "slices need"),
        (config("{devices: all, mig-enabled: false, device-filter: [A100]}"), "not a PCI ID"),
        ("version: v2\nmig-configs: {}", "a.yaml:1: version: give v1"),
        ("version: v1\nmig-config: {}", "Did you mean mig-configs"),
        ("kind: ConfigMap", "holds no mig-parted config"),
        ("version: v1\n---\nversion: v1", "a.yaml:3: a second"),
    ],
)
def test_refuses_what_mig_parted_would(read, text, said):
    with pytest.raises(GpuyardError, match=said):
        layouts(read, text)


def test_reads_the_operators_whole_list(shared):
    found = mig_parted.read(
        shared / "data/gpu-operator/assets/state-mig-manager/0400_configmap.yaml"
    )
    assert len(found) == 81
    assert found["all-1g.5gb"][0].mig_devices == {"1g.5gb": 7}
