"""The contract suite's rig for the sandbox's own cloud, which boots its nodes by itself."""

import secrets
from contextlib import contextmanager
from unittest.mock import patch

from aiohttp import ClientSession

from gpuyard.api.pool import PoolSpec
from gpuyard.api.providers import sandbox as objects
from gpuyard.clouds.provider import Cause
from gpuyard.kube.errors import refusal
from gpuyard.sandbox.cluster.api import Api
from gpuyard.sandbox.cluster.cloud import CONFIG_MAPS, GROUPS
from gpuyard.sandbox.cluster.state import State
from tests.cluster.helpers import eventually

_GPUS = "l4:1"
_FAULTS = {Cause.STOCK_OUT: "stock-out", Cause.QUOTA: "quota", None: "clear"}


class Rig:
    unknown_type = "z9000:1"
    cpu_type = "none"

    def __init__(self, sandbox):
        self.env = {}
        self.flags = ["--gpus", _GPUS]
        self.throttled = 0
        self.api = Api(State.named(sandbox.name))
        self._cloud = sandbox.cloud

    def spec(self, **changes):
        return PoolSpec(**{"provider": "sandbox", "instance_type": _GPUS, "max": 3, **changes})

    def fail_orders(self, cause, group=None):
        self._cloud.fault(group, _FAULTS[cause])

    def throttle(self, n):
        """Only within this process: a real API server cannot be told to throttle."""
        self.throttled = n

    def foreign_group(self):
        name = f"foreign-{secrets.token_hex(2)}"
        group = objects.InstanceGroup(gpus=_GPUS, zone="local", max=3, labels={"made-by": "hand"})
        self.api.send("POST", CONFIG_MAPS, objects.new_group(name, group))
        return name

    def hand_to_autoscaler(self, group):
        self._cloud.change_group(group, owner="cluster-autoscaler (named as the group's owner)")

    def inventory(self):
        found = set()
        for stored in self.api.send("GET", GROUPS)["items"]:
            found.add(stored["metadata"]["name"])
            found.update(each.name for each in objects.group_of(stored).instances)
        return found


@contextmanager
def rig(sandbox, machines=None):
    it, request = Rig(sandbox), ClientSession.request

    def throttling(session, method, url, **options):
        if it.throttled and CONFIG_MAPS in str(url):
            it.throttled -= 1
            raise refusal("reach the cloud", b"Too many requests", 429)
        return request(session, method, url, **options)

    sandbox.cloud.change_region(boots=machines is not None)
    try:
        with patch.object(ClientSession, "request", throttling):
            yield it
    finally:
        it.api.send("DELETE", GROUPS)
        eventually(lambda: not it.inventory())
        sandbox.cloud.change_region(boots=True, fault=None)
