"""The faults, and the seeded order in which they come."""

import itertools
import signal
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

from gpuyard.agent import checkpoint
from gpuyard.api import names
from gpuyard.kube import kinds
from tests.chaos import outages
from tests.chaos.witness import now
from tests.cluster.helpers import GPU, eventually, kill

SHARED = f"{GPU}.shared"
# By node. A run begins and ends with the first of each.
POLICIES = {
    "sliced": [
        {"mig": {"layout": "on-demand"}},
        {"mig": {"layout": "on-demand"}, "exclude": [0]},
        {"mig": {"layout": "all-balanced"}},
        {"mig": {"layout": "all-disabled"}},
    ],
    "shared": [
        {"sharing": [{"resource": GPU, "replicas": 2, "rename": SHARED, "gpus": [0]}]},
        {"sharing": [{"resource": GPU, "replicas": 3, "rename": SHARED}]},
        {"sharing": [{"resource": GPU, "replicas": 2, "rename": SHARED}], "exclude": [0]},
        {},
    ],
}
KINDS = (
    "kill agent",
    "stop agent",
    "kill nvml",
    "kill controller",
    "kill kubelet",
    "kill api server",
    "cut off node",
    "expire watches",
    "reboot node",
    "fill state disk",
    "corrupt state file",
    "break gpu",
    "edit policy",
)
# Kubernetes' own watches back off for up to a minute after a few of these, and forget that only
# after two quiet minutes. Until then no pod starts, so more of them would leave little to check.
_RARE = ("kill api server", "expire watches")
_ROUNDS_APART = 4
_GPU_FAULTS = (("xid", 119), ("lost", None), ("ecc", None), ("hang", None))
_DAMAGE = (b"", b'{"version": 1, "cards": {"0000', b"\0" * 4096, b'{"cards": 7}', b"[" * 10**5)
_OUTAGE_SECONDS = (2, 6)


class Faults:
    """No fault waits for gpuyard to get over the one before. A full disk and a broken GPU also
    last through the next two."""

    def __init__(self, cluster, rng):
        self.done = Counter()
        self.reboots = []
        self._cluster = cluster
        self._node = cluster.sandbox.node
        self._control_plane = outages.ControlPlane(cluster.sandbox)
        self._rng = rng
        self._lasting = {}
        self._policies = {}

    def rounds(self):
        """Lists of kinds. The first has all, and the rare ones come in a round's first half."""
        for number in itertools.count():
            order = [kind for kind in KINDS if kind not in _RARE]
            self._rng.shuffle(order)
            turn, rest = divmod(number, _ROUNDS_APART)
            for kind in _RARE if number == 0 else () if rest else [_RARE[turn % 2]]:
                order.insert(self._rng.randrange(len(order) // 2), kind)
            yield order

    def inject(self, kind):
        node = self._rng.choice(list(POLICIES))
        print(f"{now():.2f} {kind} ({node})")
        self.done[kind] += 1
        for each, (until, cause) in list(self._lasting.items()):
            if each == kind or until < self.done.total():
                self._lasting.pop(each)
                cause.close()
        if lasting := getattr(self, f"_{kind.replace(' ', '_')}")(node):
            self._lasting[kind] = self.done.total() + 2, (cause := ExitStack())
            cause.enter_context(lasting)

    def end(self):
        """Removes every cause, and puts the first policies in force."""
        while self._lasting:
            self._lasting.popitem()[1][1].close()
        for node, policies in POLICIES.items():
            self._set_policy(node, policies[0])

    def _kill_agent(self, node):
        self._kill(names.AGENT, "gpuyard.agent", node)

    def _stop_agent(self, node):
        self._delete(eventually(lambda: self._cluster.agent(node)))

    def _kill_nvml(self, node):
        kill(self._find(names.AGENT, "gpuyard.host.nvml.worker", node)[1])

    def _kill_controller(self, _):
        self._kill(names.CONTROLLER, "gpuyard.controller")

    def _kill_kubelet(self, node):
        outages.kill_kubelet(self._node(node))

    def _kill_api_server(self, _):
        with self._control_plane.api_server_down():
            time.sleep(self._rng.uniform(*_OUTAGE_SECONDS))

    def _cut_off_node(self, node):
        addresses = self._cluster.node(node)["status"]["addresses"]
        (address,) = (each["address"] for each in addresses if each["type"] == "InternalIP")
        with self._control_plane.cut_off(address):
            time.sleep(self._rng.uniform(*_OUTAGE_SECONDS))

    def _expire_watches(self, _):
        self._control_plane.expire_watches()

    def _reboot_node(self, node):
        began = now()
        self._node(node).reboot()
        self.reboots.append((node, began, now()))

    def _fill_state_disk(self, node):
        return outages.full_state_disk(self._node(node))

    def _corrupt_state_file(self, node):
        """The agent reads it only as it starts, and would soon write a good one over it."""
        pod, pids = self._find(names.AGENT, "gpuyard.agent", node)
        kill(pids, signal.SIGSTOP)
        outages.overwrite(self._node(node), checkpoint.PATH, self._rng.choice(_DAMAGE))
        self._end(pod, pids)

    @contextmanager
    def _break_gpu(self, node):
        machine, gpu = self._node(node).machine, self._rng.randrange(2)
        machine.fault(gpu, *self._rng.choice(_GPU_FAULTS))
        yield
        machine.fault(gpu, "clear")

    def _edit_policy(self, _):
        for node, policies in POLICIES.items():
            others = [each for each in policies if each != self._policies[node]]
            self._set_policy(node, self._rng.choice(others))

    def _set_policy(self, node, spec):
        self._policies[node] = spec
        self._cluster.set_policy(node, nodeSelector={"kubernetes.io/hostname": node}, **spec)

    def _find(self, name, module, node=None):
        """A pod of gpuyard's that runs this module, and those processes."""

        def found():
            selector, fields = f"app.kubernetes.io/name={name}", node and f"spec.nodeName={node}"
            for pod in self._cluster.api("list", kinds.POD, dict, labels=selector, fields=fields):
                if pids := self._cluster.processes_of(pod, module):
                    return pod, pids
            return None

        return eventually(found, seconds=120, every=0.5)

    def _kill(self, name, module, node=None):
        self._end(*self._find(name, module, node))

    def _end(self, pod, pids):
        kill(pids)
        # Kubelet would restart it ever more slowly, up to five minutes, so it gets a new pod.
        if any(each["restartCount"] for each in pod["status"].get("containerStatuses", ())):
            self._delete(pod)

    def _delete(self, pod):
        self._cluster.api("delete", kinds.POD, pod["metadata"]["name"], namespace=names.NAMESPACE)
