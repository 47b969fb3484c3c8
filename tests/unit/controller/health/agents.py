"""A stand-in for the agents' side of repair: faults, holders, resets and reboots."""

import asyncio
from collections import Counter

from gpuyard.api import names
from gpuyard.api.meta import timestamp
from gpuyard.api.repair import repair_reboot_id
from gpuyard.kube import kinds
from gpuyard.kube.objects import GpuNode
from tests.memory import builders

GPU = names.GPU_RESOURCE
RESET_SECONDS = 8
REBOOT_SECONDS = 120
_HEALTHY = {"state": "Ready", "reason": "Passed", "fault": "", "faultSince": 0, "activeFaults": []}


class Agents:
    """`reset` is the outcome of every reset: helps, useless, Refused, Failed or ignored.

    `resets` and `reboots` count what was carried out, by node. `harmed` has the pods that were on a
    node when it rebooted, and the pods that held a GPU for which a new reset was approved.
    """

    def __init__(self, api, clock):
        self.api, self.clock = api, clock
        self.reset, self.reboot = "helps", "helps"
        self.resets, self.reboots, self.harmed = Counter(), Counter(), []
        self._holders, self._seen, self._down = {}, set(), set()

    def status(self, node):
        return self.api.get(kinds.GPU_NODE, node, GpuNode).status

    def step(self, node, index=0):
        repairs = self.api.get(kinds.GPU_NODE, node, GpuNode).spec.repairs
        record = repairs.get(self.status(node).gpus[index].uuid)
        return record and record.step

    def slices(self, node, index=0):
        return [s.uuid for each in self.status(node).gpus[index].instances for s in each.slices]

    def start_pod(self, name, node, device=0, *, owner="ReplicaSet", age=60, **metadata):
        """Runs a pod on the GPU with the index `device`, or on the slice with that UUID."""
        started = {"startTime": timestamp(self.clock.time() - age)}
        patch = {"metadata": metadata, "status": started}
        self.api.add(builders.pod(name, {GPU: 1}, node=node, owner=owner, patch=patch))
        self.allocate(name, node, device)

    def allocate(self, pod, node, device=0):
        uuid = device if isinstance(device, str) else self.status(node).gpus[device].uuid
        self._holders[node, uuid, pod] = self.api.get(kinds.POD, pod)["metadata"]["uid"]
        self._report_holders(node)

    def fault(self, node, index=0, reason="Xid48", needs="reset", ended=True, mig_device=""):
        now = int(self.clock.time())
        fault = {"reason": reason, "since": now, "needs": needs, "endedWork": ended}
        fields = {"fault": reason, "faultSince": now, "serial": f"SN{index}"}
        fields["activeFaults"] = [fault | {"migDevice": mig_device}]
        if mig_device:
            fields["withheld"] = {mig_device: reason}
        else:
            fields |= {"state": "Unusable", "reason": reason}
        self.change(node, index, **fields)

    def clear(self, node, index=0):
        self.change(node, index, **_HEALTHY, withheld={})

    def change(self, node, index, **fields):
        gpus = self.api.get(kinds.GPU_NODE, node)["status"]["gpus"]
        gpus[index] |= fields
        count = sum(gpu["state"] == "Ready" for gpu in gpus)
        status = {"gpus": gpus, "resources": {GPU: count}, "bootId": self._boot_id(node)}
        self.api.patch(kinds.GPU_NODE, node, {"status": status})
        self.api.patch(kinds.NODE, node, {"status": {"allocatable": {GPU: str(count)}}})

    async def run(self):
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(2)
                for each in self.api.objects(kinds.GPU_NODE, GpuNode):
                    node = each.metadata.name
                    self._report_holders(node)
                    for index, gpu in enumerate(each.status.gpus):
                        request = each.spec.approved_resets.get(gpu.uuid)
                        if request and (gpu.uuid, request.id) not in self._seen:
                            self._seen.add((gpu.uuid, request.id))
                            tasks.create_task(self._reset(node, index, request.id))
                    approved = each.spec.approved_reboot == repair_reboot_id(self._boot_id(node))
                    if approved and node not in self._down and self.reboot != "ignored":
                        self._down.add(node)
                        tasks.create_task(self._reboot(node))

    def _boot_id(self, node):
        return f"boot-{self.reboots[node]}"

    def _report_holders(self, node):
        holders = {}
        for (where, uuid, name), uid in self._holders.items():
            pod = self.api.get(kinds.POD, name)
            if where == node and pod and pod["metadata"]["uid"] == uid:
                holders[uuid] = (*holders.get(uuid, ()), f"default/{name}")
        if holders != (old := self.status(node).holders):
            patch = {"status": {"holders": dict.fromkeys(old) | holders}}
            self.api.patch(kinds.GPU_NODE, node, patch)

    async def _reset(self, node, index, request):
        if (outcome := self.reset) == "ignored":
            return
        status = self.status(node)
        for uuid in (status.gpus[index].uuid, *self.slices(node, index)):
            self.harmed += status.holders.get(uuid, ())
        self.resets[node] += 1
        self.change(node, index, lastReset={"id": request, "state": "Running"})
        await asyncio.sleep(RESET_SECONDS)
        state = "Succeeded" if outcome in ("helps", "useless") else outcome
        self.change(node, index, lastReset={"id": request, "state": state})
        if outcome == "helps":
            await asyncio.sleep(3)
            self.clear(node, index)

    async def _reboot(self, node):
        pods = self.api.objects(kinds.POD, namespace="default", fields=f"spec.nodeName={node}")
        self.harmed += [pod["metadata"]["name"] for pod in pods]
        self.set_ready(node, False)
        await asyncio.sleep(REBOOT_SECONDS)
        self.reboots[node] += 1
        self._down.remove(node)
        self.set_ready(node, True)
        for index in range(len(self.status(node).gpus)):
            self.change(node, index, **(_HEALTHY if self.reboot == "helps" else {}))

    def set_ready(self, node, ready):
        old = self.api.get(kinds.NODE, node)["status"]["conditions"]
        new = [each | {"status": str(ready)} if each["type"] == "Ready" else each for each in old]
        self.api.patch(kinds.NODE, node, {"status": {"conditions": new}})
