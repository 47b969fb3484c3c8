"""The sandbox's network: each node has a veth pair to the control plane, which routes between them.

No namespace has a default route or a link to the host, so any connection to the outside fails at
once.
"""

import errno
import os
from dataclasses import dataclass
from pathlib import Path

from gpuyard.errors import GpuyardError
from gpuyard.sandbox.cluster import linux

CLUSTER = "10.0.0.0/8"
SERVICES = "10.96.0.0/16"
API_SERVICE = "10.96.0.1"
CONTROL_PLANE = "10.200.0.1"
API_PORT = 443  # the service's own port, since no kube-proxy translates it
MAX_NODES = 250


@dataclass(frozen=True)
class Link:
    """The addresses of one node's link to the control plane. Nodes are numbered from 1."""

    number: int

    @property
    def gateway(self) -> str:
        return f"10.200.{self.number}.1"

    @property
    def node(self) -> str:
        return f"10.200.{self.number}.2"

    @property
    def pods(self) -> str:
        return f"10.201.{self.number}.0/24"


def enter_control_plane() -> None:
    """Moves this process into a new network, which has the API server's addresses."""
    from pyroute2 import IPRoute

    _enter_router()
    with IPRoute() as routes:
        routes.link("set", index=1, state="up")
        for address in (CONTROL_PLANE, API_SERVICE):
            routes.addr("add", index=1, address=address, prefixlen=32)


def enter_node(link: Link, control_plane: int) -> None:
    """Moves this process into a new network, linked to that of the process `control_plane`."""
    from pyroute2 import IPRoute

    _enter_router()
    with linux.namespace(os.getpid(), "net") as node, linux.namespace(control_plane, "net") as hub:
        linux.setns(hub, linux.NEWNET)
        _add_link(link, node)
        linux.setns(node, linux.NEWNET)
    with IPRoute() as routes:
        (index,) = routes.link_lookup(ifname="eth0")
        routes.addr("add", index=index, address=link.node, prefixlen=24)
        routes.link("set", index=1, state="up")
        routes.link("set", index=index, state="up")
        routes.route("add", dst=CLUSTER, gateway=link.gateway)


def _enter_router() -> None:
    linux.unshare(linux.NEWNET)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")  # of the new namespace only


def _add_link(link: Link, node: int) -> None:
    from pyroute2 import IPRoute, NetlinkError

    name = f"node{link.number}"
    with IPRoute() as routes:
        # The kernel removes the link of an earlier boot in its own time, which may be right now.
        try:
            routes.link("del", ifname=name)
        except NetlinkError as error:
            if error.code != errno.ENODEV:
                raise
        try:
            routes.link("add", ifname=name, kind="veth", peer={"ifname": "eth0", "net_ns_fd": node})
        except NetlinkError as error:
            if error.code != errno.EOPNOTSUPP:
                raise
            raise GpuyardError(
                "This kernel has no veth devices, which join a sandbox's nodes and pods.",
                "Run `modprobe veth`, or use a kernel with CONFIG_VETH.",
            ) from error
        (index,) = routes.link_lookup(ifname=name)
        routes.addr("add", index=index, address=link.gateway, prefixlen=24)
        routes.link("set", index=index, state="up")
        routes.route("add", dst=link.pods, gateway=link.node)
