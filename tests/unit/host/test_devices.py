"""Device nodes and sockets that containers get beyond those of their GPUs."""

import contextlib
import os
import socket
import stat

import pytest
from msgspec.structs import replace

from gpuyard.api.extra_devices import ExtraDevices
from gpuyard.host.daemon_sockets import share_sockets
from gpuyard.host.devices import card_nodes, wanted_nodes
from gpuyard.host.extra_devices import grant
from gpuyard.host.root import Root
from tests.unit.host.test_files import build
from tests.unit.model.machines import machine

EXTRA = ("gdrdrv", "nvidia-fs0", "infiniband/uverbs0", "infiniband/rdma_cm", "nvidia-nvswitchctl")


@pytest.mark.parametrize(
    ("files", "made"),
    [
        ({"proc/devices": "195 nvidia\n"}, None),
        ({"proc/devices": "195 nvidia\n195 nvidia-modeset\n"}, (195, 254)),
        ({"proc/devices": "195 nvidia-frontend\n", "sys/module/nvidia_modeset/x": ""}, (195, 254)),
    ],
)
def test_the_modeset_node_is_made_where_its_module_is_loaded(tmp_path, files, made):
    assert wanted_nodes(build(tmp_path, files), []).get("nvidia-modeset") == made


def test_of_a_cards_slices_only_those_that_can_render_get_its_drm_nodes(tmp_path):
    (card,) = machine(("h100-80gb", {"1g.10gb": 2})).cards
    plain, graphics = card.gpu.instances
    instances = (plain, replace(graphics, profile="1g.24gb+gfx"))
    card = replace(card, gpu=replace(card.gpu, instances=instances))
    minors = "".join(
        f"gpu{card.gpu.minor}/gi{each.id}/{name} {each.id * 10 + n}\n"
        for each in instances
        for n, name in enumerate(("access", f"ci{each.slices[0].id}/access"))
    )
    by_path = f"dev/dri/by-path/pci-{card.pci.address}-render"
    root = build(
        tmp_path,
        {
            "proc/driver/nvidia-caps/mig-minors": minors,
            f"sys/bus/pci/devices/{card.pci.address}/drm/renderD129/dev": "",
            "dev/dri/renderD128": "",
            "dev/dri/renderD129": "",
            "dev/dri/by-path/pci-0000:00:02.0-render": "-> ../renderD128",
            by_path: "-> ../renderD129",
        },
    )
    drm = {id: [n for n in nodes if "dri" in n] for id, nodes in card_nodes(root, card).items()}
    own = ["/dev/dri/renderD129", f"/{by_path}"]
    assert drm == {card.gpu.uuid: own, graphics.slices[0].uuid: own, plain.slices[0].uuid: []}


@pytest.mark.skipif(os.geteuid() != 0, reason="it makes device nodes")
@pytest.mark.parametrize(
    ("wanted", "nodes", "mounts"),
    [
        ({}, [], []),
        ({"gdrcopy": True}, ["gdrdrv"], []),
        ({"gds": True}, ["nvidia-fs0"], ["/run/udev", "/etc/cufile.json"]),
        ({"infiniband": True}, ["infiniband/uverbs0", "infiniband/rdma_cm"], []),
        ({"nvswitch": True}, ["nvidia-nvswitchctl"], []),
        ({"imex_channels": (7,)}, ["nvidia-caps-imex-channels/channel7"], []),
    ],
)
def test_a_grant_gives_what_it_names_where_that_exists(tmp_path, wanted, nodes, mounts):
    files = {"run/udev/data/x": "", "etc/cufile.json": "", "dev/infiniband/x": ""}
    root = build(tmp_path, files)
    assert grant(root, ExtraDevices(**wanted)) == grant(root, ExtraDevices())
    build(tmp_path, {"proc/devices": "62 nvidia-caps-imex-channels\n"})
    for minor, name in enumerate((*EXTRA, "infiniband/umad0")):
        os.mknod(root / f"/dev/{name}", stat.S_IFCHR, os.makedev(63, minor))
    granted = grant(root, ExtraDevices(**wanted))
    assert granted.device_nodes == tuple(f"/dev/{name}" for name in nodes)
    assert [each.container_path for each in granted.mounts] == mounts
    assert {root.resolve(each) for each in root.glob("/dev/char/*")} == set(granted.device_nodes)


def test_the_shared_socket_follows_the_daemons_and_its_folder_stays(tmp_path):
    root, folder = Root(tmp_path), tmp_path / "run/nvidia-persistenced"
    assert share_sockets(root) == ()
    folder.mkdir(parents=True)
    for _ in range(2):
        (folder / "socket").unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as daemon, socket.socket(socket.AF_UNIX) as client:
            with contextlib.chdir(folder):
                daemon.bind("socket")
            daemon.listen()
            (mount,) = share_sockets(root)
            with contextlib.chdir(root / mount.host_path):
                assert client.connect_ex("socket") == 0
    (folder / "socket").rename(folder / "other")
    (folder / "socket").symlink_to("other")
    assert share_sockets(root) == (mount,)
    assert root.names(mount.host_path) == []
