"""Keeps some pods in flight, and notes what becomes of each."""

import math
import threading
from contextlib import suppress
from dataclasses import replace

from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.kube.errors import KubeError
from tests.chaos.invariants import Job
from tests.chaos.witness import diarist, now
from tests.cluster.helpers import GPU

_IN_FLIGHT = 8
_SECONDS = (1, 1, 2, 2, 2, 4, 4, 10)
# Some pods stay through many faults, and stand in the way of new layouts.
_LONG_SECONDS = 45
# A policy may offer nothing that a pod asks for, and its place is then given to another.
_PATIENCE_SECONDS = 15
# Between the pool's pods. They then come before, while and after its idle node is returned.
_GAP_SECONDS = (0, 12)


class Churn:
    """`weights` is by resource. It needs a `cluster` that no other thread uses.

    With a `pool`, whose nodes have its name as a taint, one more pod at a time asks for those.
    """

    def __init__(self, cluster, rng, weights, pool=None):
        self._cluster = cluster
        self._rng = rng
        self._weights = weights
        self._pool = pool
        self._pool_job, self._gap = Job(GPU, fate="Succeeded"), 0
        self._jobs = {}
        self._lock = threading.RLock()

    def jobs(self):
        return {name: replace(job) for name, job in self._jobs.copy().items()}

    def submit(self, resource, seconds, node=None, pool=None, patience=math.inf):
        manifest = diarist(resource, seconds, node)
        if pool:
            manifest["spec"]["nodeSelector"] = {names.POOL_LABEL: pool}
            manifest["spec"]["tolerations"] = [{"key": pool, "operator": "Exists"}]
        name = manifest["metadata"]["name"]
        with self._lock:
            # Noted first, since the pod may exist even if no answer comes.
            self._jobs[name] = Job(resource, seconds, deadline=now() + patience)
            self._cluster.create(manifest)
        return name

    def drain(self):
        """Make no more pods, and withdraw those that have no node yet, and the long ones."""
        with self._lock:
            self._weights, self._pool = {}, None
            for job in self._jobs.values():
                if not job.fate and (not job.node or job.seconds == _LONG_SECONDS):
                    job.fate = "Withdrawn"

    def step(self):
        with self._lock, suppress(KubeError):
            self._follow()
            weights = self._weights
            if weights and sum(not job.fate for job in self.jobs().values()) < _IN_FLIGHT:
                (resource,) = self._rng.choices(list(weights), weights.values())
                seconds = self._rng.choice((*_SECONDS, _LONG_SECONDS))
                self.submit(resource, seconds, patience=_PATIENCE_SECONDS)
            if self._pool and self._pool_job.fate and now() > self._pool_job.fate_known + self._gap:
                name = self.submit(GPU, self._rng.choice(_SECONDS), pool=self._pool)
                self._pool_job, self._gap = self._jobs[name], self._rng.uniform(*_GAP_SECONDS)

    def _follow(self):
        found = self._cluster.api("list", kinds.POD, dict, namespace="default")
        pods = {each["metadata"]["name"]: each for each in found}
        for name, job in self._jobs.items():
            pod = pods.get(name)
            if not job.fate:
                job.node = pod["spec"].get("nodeName", "") if pod else job.node
                job.detail = str(pod["status"]) if pod else "its Pod was deleted"
                job.fate_known = now()
                job.fate = _fate(job, pod)
            if pod and job.fate and "deletionTimestamp" not in pod["metadata"]:
                self._cluster.delete(name)


def _fate(job, pod):
    if not pod:
        return "Lost" if job.node else "Withdrawn"
    phase, reason = pod["status"]["phase"], pod["status"].get("reason", "")
    if phase == "Failed":
        return "Refused" if reason.startswith(("UnexpectedAdmission", "OutOf")) else "Lost"
    if phase == "Succeeded":
        return phase
    return "Withdrawn" if not job.node and now() > job.deadline else ""
