"""Reads what pods and hardware really did from the nodes' files. It asks gpuyard nothing."""

import os
import re
import threading
import time
from contextlib import suppress

from gpuyard.sandbox.cluster.state import State
from gpuyard.sandbox.simulator import mig
from gpuyard.sandbox.simulator.store import Store
from tests.chaos.invariants import History, Run, Stretch
from tests.cluster.helpers import pod

_DIARIES = "/var/log/chaos"
_DIARY = """
beat() { read now _ </proc/uptime; echo $now; }
beat; exec >/diaries/$HOSTNAME@$now
end=$((${now%.*} + $0))
beat; nvidia-smi -L || exit
while beat; [ ${now%.*} -lt $end ]; do sleep 0.5; done
echo finished
"""


def now():
    """The clock of /proc/uptime."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def diarist(resource, seconds, node=None):
    """A pod that writes down its device, and then the time for as long as it lives."""
    volume = {"name": "diaries", "hostPath": {"path": _DIARIES, "type": "DirectoryOrCreate"}}
    return pod(
        node,
        _DIARY,
        resource=resource,
        spec={"volumes": [volume]},
        args=[str(seconds)],
        volumeMounts=[{"name": "diaries", "mountPath": "/diaries"}],
    )


class Witness:
    def __init__(self, sandbox):
        self._nodes = State.named(sandbox.name).nodes
        self._lock = threading.Lock()
        self._hardware = {}
        self._runs = {}
        # Kept open until they are finished, since a deleted node takes its files with it.
        self._open = {}

    def look(self):
        with self._lock:
            self._look()

    def history(self, jobs, reboots=()):
        """Take `jobs` first: a pod's diary is then complete if its fate is known."""
        with self._lock:
            present = self._look()
            return History(
                jobs=jobs,
                runs=[run for run in self._runs.values() if run.pod in jobs],
                hardware={node: list(each) for node, each in self._hardware.items()},
                reboots=list(reboots),
                deleted_nodes=self._hardware.keys() - present,
            )

    def close(self):
        for descriptor in self._open.values():
            os.close(descriptor)

    def _look(self):
        present = {file.parent.name for file in self._nodes.glob("*/node.json")}
        for node in present:
            with suppress(FileNotFoundError):
                root = self._nodes / node / "root"
                self._read_hardware(node, root)
                for name in os.listdir(f"{root}{_DIARIES}"):
                    if (node, name) not in self._open and (node, name) not in self._runs:
                        self._open[node, name] = os.open(f"{root}{_DIARIES}/{name}", os.O_RDONLY)
        for key, descriptor in list(self._open.items()):
            if run := _parse(*key, os.pread(descriptor, 2**16, 0).decode()):
                self._runs[key] = run
                if run.finished:
                    os.close(self._open.pop(key))
        return present

    def _read_hardware(self, node, root):
        before, serials = now(), {}
        for card in Store(str(root)).read()["cards"]:
            serials |= {each["uuid"]: each["serial"] for _, each in mig.devices(card)}
            if not card["mig"]:
                serials[card["uuid"]] = 0
        stretches = self._hardware.setdefault(node, [])
        if stretches and stretches[-1].serials == serials:
            stretches[-1].until = before
        else:
            stretches.append(Stretch(now(), before, serials))


def _parse(node, name, text):
    times = [float(each) for each in re.findall(r"^[\d.]+(?=\n)", text, re.MULTILINE)]
    if len(times) < 2:
        return None
    (card,) = re.findall(r"GPU-[\w-]+", text)
    (part,) = re.findall(r"MIG-[\w-]+", text) or [None]
    finished = text.endswith("finished\n")
    return Run(name.partition("@")[0], node, card, part, times[0], times[-1], finished)
