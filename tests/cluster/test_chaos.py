"""Every kind of fault, under pod churn. docs/reference/chaos.md has the steps and the checks."""

import os
import pickle
import random
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from gpuyard.errors import GpuyardError
from gpuyard.model.fractions import fraction_resource
from tests.chaos import scene, summary
from tests.chaos.churn import Churn
from tests.chaos.convergence import release_at_daily_limit, unrest
from tests.chaos.faults import Faults
from tests.chaos.history import Job, now
from tests.chaos.invariants import violations
from tests.chaos.logs import LogKeeper
from tests.chaos.recorder import Recorder
from tests.chaos.scene import SHARED
from tests.chaos.witness import Witness
from tests.cluster.helpers import GPU, Cluster, eventually, repeating

# Whatever the time, each kind of fault comes once.
SECONDS = float(os.environ.get("GPUYARD_CHAOS_SECONDS", 0))
SEED = int(os.environ.get("GPUYARD_CHAOS_SEED", 1))
RECORDS = os.environ.get("GPUYARD_CHAOS_RECORDS")
LONG_RUN_SECONDS = 1200
CONVERGENCE_SECONDS = 30
PAUSE_SECONDS = (1, 4)
OFFERS = dict.fromkeys(scene.NODES) | {"shared": {GPU: 1, SHARED: 2}}
SLICES = {"1g.10gb": 4, "2g.20gb": 2, "3g.40gb": 2, "7g.80gb": 1}
WEIGHTS = (
    {GPU: 4, SHARED: 3}
    | {f"nvidia.com/mig-{name}": weight for name, weight in SLICES.items()}
    | {fraction_resource(gib): 2 for gib in (4, 6, 10)}
    | dict(zip(map(scene.claimed, scene.CLAIMED_SHAPES), (1, 3, 1), strict=True))
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500 + SECONDS)]


@pytest.fixture
def cluster(start_sandbox, tmp_path_factory):
    up = start_sandbox(*scene.node_specs(), install=False, feature_gates=scene.GATES)
    with up as sandbox, Cluster(sandbox) as cluster:
        scene.set_up(cluster, tmp_path_factory.mktemp("images"))
        yield cluster


@pytest.fixture
def records(tmp_path):
    """The folder for the logs, for each version of each object, and for the History."""
    folder = Path(RECORDS) if RECORDS else tmp_path
    folder.mkdir(parents=True, exist_ok=True)
    print(f"\nRecords in {folder}. Add {time.time() - now():.2f} to a time for Unix seconds.")
    return folder


def converge(cluster):
    """How many seconds that takes."""
    began, told = now(), []

    def at_rest():
        release_at_daily_limit(cluster, OFFERS)
        if (left := unrest(cluster, OFFERS)) != told:
            told[:] = left
            print(f"{now():.2f} waiting for {left}")
        assert not left
        return True

    eventually(at_rest, seconds=240, every=0.5)
    return now() - began


class Chaos:
    """One run. A step that fails is noted in `failures`, and the run goes on."""

    def __init__(self, cluster, records, stack):
        sandbox, enter = cluster.sandbox, stack.enter_context
        self.failures = []
        self._cluster, self._records, self._told = cluster, records, set()
        self._faults = Faults(cluster, random.Random(SEED))
        self._faults.end()
        enter(repeating(enter(closing(LogKeeper(sandbox, records))).copy, 1))
        converge(cluster)
        self._witness = enter(closing(Witness(sandbox)))
        self._recorder = enter(Recorder(sandbox, records / "objects.jsonl"))
        pods, pool = random.Random(f"pods {SEED}"), random.Random(f"pool {SEED}")
        self._churn = Churn(enter(Cluster(sandbox)), self._recorder, pods, WEIGHTS, pool)
        enter(repeating(self._witness.look, 0.2))
        enter(repeating(self._churn.step, 0.3))

    def history(self):
        found = self._recorder.add_to(self._witness.history(self._churn.jobs()))
        return replace(found, faults=self._faults.done, policies=self._faults.policies.spans())

    def check(self):
        """Prints what is new. Only the last check counts, since it has the complete records."""
        history = self.history()
        (self._records / "history.pickle").write_bytes(pickle.dumps(history))
        found = violations(history)
        print(*(f"FAILED {each}\n" for each in found if each not in self._told), sep="", end="")
        self._told.update(found)
        return history, found

    def inject_faults(self):
        pauses = random.Random(f"pauses {SEED}")
        eventually(lambda: self.history().runs, seconds=120, every=0.5)
        began = now()
        for kinds in self._faults.rounds():
            for kind in kinds:
                time.sleep(pauses.uniform(*PAUSE_SECONDS))
                with self._step(kind):
                    self._faults.inject(kind)
                    release_at_daily_limit(self._cluster, OFFERS)
            self.check()
            if now() > began + SECONDS:
                break
        self._faults.end()
        print(f"Seed {SEED}: {len(self._faults.done)} faults in {now() - began:.0f} s")

    def come_to_rest(self):
        self._churn.drain()
        with self._step("coming to rest"):
            print(f"At rest {(took := converge(self._cluster)):.1f} s after the last fault")
            assert took <= CONVERGENCE_SECONDS

    def run_a_pod_of_each_kind(self):
        churn, sandbox = self._churn, self._cluster.sandbox

        def all_ended():
            assert {name: job for name, job in churn.jobs().items() if not job.fate} == {}
            return True

        with self._step("the last pods"):
            jobs = [*map(Job, WEIGHTS), Job(GPU, for_pool=True)]
            for job in jobs:
                churn.submit(job)
            eventually(all_ended, seconds=120)
            assert [job for job in jobs if job.fate != "Succeeded"] == []
        with self._step("the pool's return to zero"):
            eventually(lambda: len(sandbox.nodes()) == len(OFFERS), seconds=120)

    @contextmanager
    def _step(self, name):
        try:
            yield
        except (AssertionError, GpuyardError, pytest.fail.Exception) as error:
            self.failures.append(f"{name}, at {now():.2f}: {error}")
            print(f"FAILED {self.failures[-1]}")


def test_no_fault_harms_a_pod_and_the_cluster_comes_to_rest(cluster, records):
    with ExitStack() as stack:
        chaos = Chaos(cluster, records, stack)
        chaos.inject_faults()
        chaos.come_to_rest()
        chaos.run_a_pod_of_each_kind()
        history, found = chaos.check()

    counts = summary.tally(history)
    print(*(f"{count:6} {name}" for name, count in sorted(counts.items())), sep="\n")
    if SECONDS >= LONG_RUN_SECONDS:
        found += [f"there were no {name}" for name in summary.EXPECTED if not counts[name]]
    assert not (failures := chaos.failures + found), "\n".join(failures)
