"""What must hold whatever happens. Times are this machine's uptime, which all pods share."""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class Run:
    """One start of a pod's container, as the container itself wrote it down."""

    pod: str
    node: str
    card: str
    slice: str | None
    start: float
    last_seen: float
    finished: bool

    @property
    def device(self):
        return self.slice or self.card

    def __str__(self):
        return f"{self.pod} ({self.device} on {self.node}, {self.start} to {self.last_seen})"


@dataclass
class Job:
    """One pod, as the API server told of it."""

    resource: str
    seconds: int = 0
    # When it is withdrawn, if it has no node by then.
    deadline: float = 0
    node: str = ""
    # Succeeded; Withdrawn, by the churn itself; Refused, by kubelet; or Lost, in any other way.
    fate: str = ""
    fate_known: float = 0
    detail: str = ""

    @property
    def shares(self):
        return self.resource.endswith(".shared")


@dataclass
class Stretch:
    """A time for which a node's hardware had these devices. A recut slice has a new serial."""

    since: float
    until: float
    serials: dict[str, int]


@dataclass
class History:
    jobs: dict[str, Job] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    hardware: dict[str, list[Stretch]] = field(default_factory=dict)
    # The node, and when its reboot began and ended.
    reboots: list[tuple[str, float, float]] = field(default_factory=list)
    deleted_nodes: set[str] = field(default_factory=set)


def one_pod_for_each_device(history):
    running = defaultdict(list)
    for run in sorted(history.runs, key=lambda run: run.start):
        running[run.card] = [each for each in running[run.card] if run.start < each.last_seen]
        for other in running[run.card]:
            apart = run.slice and other.slice and run.slice != other.slice
            willing = history.jobs[run.pod].shares and history.jobs[other.pod].shares
            if not (apart or (willing and run.device == other.device)):
                yield f"{run} and {other} had one device"
        running[run.card].append(run)


def no_pod_loses_its_device(history):
    for run in history.runs:
        job = history.jobs[run.pod]
        serials = {
            each.serials.get(run.device)
            for each in history.hardware.get(run.node, ())
            if each.since < run.last_seen and run.start < each.until
        }
        if None in serials or len(serials) > 1:
            yield f"{run} had its device destroyed under it"
        if bool(run.slice) != ("/mig-" in job.resource):
            yield f"{run} asked for {job.resource}"
        rebooted = any(
            node == run.node and run.start < end and began < job.fate_known
            for node, began, end in history.reboots
        )
        if job.fate not in ("", "Withdrawn") and not (run.finished or rebooted):
            yield f"{run} was cut short: {job.detail}"


def no_busy_node_is_deleted(history):
    runs = {run.pod: run for run in history.runs}
    for name, job in history.jobs.items():
        run = runs.get(name)
        node = run.node if run else job.node
        busy = not run.finished and job.fate != "Withdrawn" if run else job.fate == "Lost"
        if busy and node in history.deleted_nodes:
            yield f"{node} was deleted under {name}: {job.detail}"


def violations(history):
    checks = one_pod_for_each_device, no_pod_loses_its_device, no_busy_node_is_deleted
    return [violation for check in checks for violation in check(history)]
