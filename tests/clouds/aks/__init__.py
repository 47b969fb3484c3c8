"""Azure on loopback, for the real SDK."""

from contextlib import contextmanager

from gpuyard.api.pool import PoolSpec
from gpuyard.api.providers.aks import Aks
from gpuyard.clouds.aks.arm import ENDPOINT, TOKEN
from tests.clouds.aks import catalog
from tests.clouds.aks.cloud import Azure
from tests.clouds.aks.server import CONTROLLER_TOKEN, USER_TOKEN, Server

PLACE = {
    "cluster": catalog.CLUSTER,
    "resource_group": catalog.GROUP,
    "subscription": catalog.SUBSCRIPTION,
}


class Rig:
    unknown_type = "Standard_NC4as_T9_v3"
    cpu_type = "Standard_D4s_v5"

    def __init__(self, azure, server):
        self.azure, self.server = azure, server
        self.env = {ENDPOINT: server.url, TOKEN: USER_TOKEN}
        # With only the rights that `pool create` gave to the managed identity.
        self.controller_env = self.env | {TOKEN: CONTROLLER_TOKEN}
        self.flags = [
            word for key, value in PLACE.items() for word in (f"--{key.replace('_', '-')}", value)
        ]

    def spec(self, **changes):
        usual = {"provider": "aks", "instance_type": catalog.T4, "max": 3, "aks": Aks(**PLACE)}
        return PoolSpec(**usual | changes)

    def fail_orders(self, cause, group=None):
        self.azure.shortage = (cause, group)

    def intercept(self, hook):
        self.server.intercept = hook

    def throttle(self, n):
        self.server.throttled = n

    def foreign_group(self, name="", **properties):
        name = name or f"theirs{len(self.azure.pools)}"
        usual = {"vmSize": catalog.T4, "count": 0, "mode": "User", "nodeLabels": {"team": "other"}}
        with self.azure.lock:
            self.azure.put_pool({"properties": usual | properties}, name)
            self.azure.finish(name)
        return name

    def hand_to_autoscaler(self, group):
        with self.azure.lock:
            self.azure.edit(group, enableAutoScaling=True, minCount=0, maxCount=5)

    def inventory(self):
        with self.azure.lock:
            machines = (name for each in self.azure.machines.values() for name in each)
            return {*self.azure.pools, *machines, *self.azure.resources}


@contextmanager
def rig(sandbox, machines=None):
    azure = Azure(machines)
    with Server(azure) as server:
        yield Rig(azure, server)
