"""Whether a node gets a driver from us, and the next step of a change from one to another.

    Idle -> Draining -> Releasing -> Swapping -> Idle
                                     Failed   -> Idle, or Draining if the policy changes

A plan says how things should be, not what to do, so it can be made and applied again at any time.
"""

from collections.abc import Mapping
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.api.driver import DRIVER_ROLLOUT, ROOT, DriverSpec, UpgradeState, is_pinned
from gpuyard.api.gpunode import DRIVER_READY, READY, GpuNodeStatus
from gpuyard.api.meta import Condition, condition, find
from gpuyard.api.policy import DriverSettings
from gpuyard.model.policy import Policy
from gpuyard.model.problems import NOT_IN_DRIVER
from gpuyard.runtime.text import join_truncated

# For nodes that have no driver yet. 580 is the last branch that drives Maxwell, Pascal and Volta.
DEFAULT_VERSION = "580.178.04"

# Reasons of a Progress.
CRASHED = "DriverCrashed"
HOST_DRIVER = "HostDriver"
NO_IMAGE = "ImageUnavailable"
NO_SUBSCRIPTION = "SubscriptionMissing"
NOUVEAU = "NouveauLoaded"
POD_FAILURES = (CRASHED, NO_IMAGE, NO_SUBSCRIPTION, NOUVEAU)

_UNHEARD = Condition(type="", status="Unknown", reason="", message="The agent has not reported.")


class Progress(Struct, frozen=True, kw_only=True):
    """How a pod is doing. With `trouble`, `reason` is one word for it."""

    ready: bool = False
    reason: str = ""
    trouble: str = ""


class NodeUpgradeInput(Struct, frozen=True, kw_only=True):
    """One node. `pod` is about the recorded driver, and None once no driver pod of ours is there.

    `check` is about the wanted driver's images. `generation` is the GpuNode's. `gpu_pods` and
    `daemons`, which is those of them that a DaemonSet would put back, are as namespace/name.
    `failed` has the other nodes of the same policy whose upgrade has failed. `queued` says why the
    disruption budget has no room for this node, and is empty if it has.
    """

    now: float
    policy: Policy
    status: GpuNodeStatus
    generation: int = 1
    node_ready: bool = True
    record: UpgradeState | None = None
    pod: Progress | None = None
    check: Progress = Progress()
    gpu_pods: tuple[str, ...] = ()
    daemons: tuple[str, ...] = ()
    other_installer: str = ""
    failed: Mapping[str, UpgradeState] = {}
    queued: str = ""

    @property
    def settings(self) -> DriverSettings:
        return self.policy.spec.driver

    @property
    def ready_gpus(self) -> int:
        return sum(gpu.state == "Ready" for gpu in self.status.gpus)

    @property
    def needs_budget(self) -> bool:
        """Whether starting an upgrade now would take working GPUs out of service."""
        record = self.record or UpgradeState()
        # A driver that was never validated may be carrying jobs all the same.
        return record.step == "Idle" and bool(record.good or self.gpu_pods or self.ready_gpus)

    def said(self, type: str) -> Condition:
        return find(self.status.conditions, type) or _UNHEARD

    def answers(self, *reasons: str) -> bool:
        """Whether the agent says one of these of its driver, having seen what we last asked."""
        said = self.said(DRIVER_READY)
        return said.reason in reasons and said.observed_generation >= self.generation


class UpgradePlan(Struct, frozen=True):
    """`delay` is when to look again if nothing changes."""

    record: UpgradeState | None = None
    condition: Condition | None = None
    release: bool = False
    evict: tuple[str, ...] = ()
    delay: float | None = None


def wanted(node: NodeUpgradeInput) -> DriverSpec | None:
    """The driver that the node should have if it is to have one from us."""
    record, settings = node.record or UpgradeState(), node.settings
    if node.policy.mistake or node.said(READY).reason == "OtherPlugin":
        return record.driver
    if settings.source == "host":
        return None
    if not node.policy.name and (kept := record.good or record.driver):
        return kept
    version = settings.version
    if not version and not is_pinned(settings.image):
        # A node stays on its version when gpuyard's default moves on.
        same_kind = record.good and record.good.precompiled == settings.precompiled
        version = (record.good.version if record.good and same_kind else "") or DEFAULT_VERSION
    return DriverSpec(
        version=version.partition(".")[0] if settings.precompiled else version,
        image=settings.image,
        precompiled=settings.precompiled,
        kernel_module=settings.kernel_module,
    )


def plan(node: NodeUpgradeInput) -> UpgradePlan:
    record, build = node.record, wanted(node)
    if record is None:
        return _first(node, build) if build else UpgradePlan()
    if _host_took_over(node, record):
        message = "The host has got a driver of its own, so gpuyard withdraws its driver pod."
        return UpgradePlan(None, _not_yet(HOST_DRIVER, message))
    if build == record.driver:
        return _settle(node, record)
    if obstacle := _obstacle(node, build):
        return replace(_settle(node, record), condition=obstacle)
    return _advance(node, record, build)


def _first(node: NodeUpgradeInput, build: DriverSpec) -> UpgradePlan:
    said, insists = node.said(DRIVER_READY), node.settings.source == "container"
    if said.reason in ("", "DriverReleased"):
        return UpgradePlan()
    if said.reason == NOUVEAU:  # With no driver on the host the agent says DriverMissing.
        message = "nouveau keeps the host's driver out. Run `gpuyard host prepare`, and reboot."
        return UpgradePlan(None, _not_yet(said.reason, message))
    if said.reason != "DriverMissing":
        message = (
            "The node has a driver that gpuyard did not put there, and will not unload. "
            "Remove it and reboot, or set driver.source to auto."
        )
        return UpgradePlan(None, _not_yet(HOST_DRIVER, message) if insists else None)
    if node.other_installer:
        message = f"Pod {node.other_installer} installs a driver here. Remove it to get {build}."
        return UpgradePlan(None, _not_yet("OtherInstaller", message))
    grace = 0 if insists else node.settings.grace_seconds
    missing_since = datetime.fromisoformat(said.last_transition_time).timestamp()
    if grace and (left := missing_since + grace - node.now) > 0:
        message = f"Giving the host's own driver {grace} s to appear before installing {build}."
        return UpgradePlan(None, _not_yet("WaitingForHost", message), delay=left)
    return _settle(node, UpgradeState(driver=build))


def _host_took_over(node: NodeUpgradeInput, record: UpgradeState) -> bool:
    """As when someone answers a failing pod by installing a driver, which a retry would unload."""
    reason, driver = node.pod.reason if node.pod else "", node.status.driver
    if reason not in POD_FAILURES:
        return reason == HOST_DRIVER
    if driver:
        return driver.root != ROOT
    return record.good is None and node.said(DRIVER_READY).reason in ("DriverNotLoaded", NOUVEAU)


def _obstacle(node: NodeUpgradeInput, build: DriverSpec | None) -> Condition | None:
    """Why the node may not move on to `build`."""
    if build and not node.check.ready:
        checking = f"Pulling the image of {build}, before anything is disturbed."
        return _not_yet(node.check.reason or "Checking", node.check.trouble or checking)
    for name, other in sorted(node.failed.items()):
        if _same_change(node, other, build):
            message = f"The change failed on node {name}. Repair that, or revert the policy."
            return _not_yet("Halted", message)
    if not node.needs_budget:
        return None  # It has its place in the budget, or needs none.
    if not node.node_ready:
        return _not_yet("NodeNotReady", "The change of driver waits for the node to be Ready.")
    return _not_yet("Queued", node.queued) if node.queued else None


def _same_change(node: NodeUpgradeInput, other: UpgradeState, build: DriverSpec | None) -> bool:
    """Under a policy that names no version, each node takes the change at its own."""
    if build and other.good and not node.settings.version:
        return other.driver in (build, replace(build, version=other.good.version))
    return other.driver == build


def _advance(node: NodeUpgradeInput, record: UpgradeState, build: DriverSpec | None) -> UpgradePlan:
    """One step at a time, so that each is stored before the next is judged."""
    evicts = node.settings.upgrade.evict
    aim = f"{build} can replace it" if build else "it can be removed"
    if record.step not in ("Draining", "Releasing"):
        message = f"Tainted, so that the driver falls idle and {aim}."
        return UpgradePlan(replace(record, step="Draining"), _not_yet("Draining", message))
    # A DaemonSet's pod may tolerate the taint, and then comes back for as long as GPUs are offered.
    later = node.daemons if evicts and record.step == "Draining" else ()
    if pods := tuple(pod for pod in node.gpu_pods if pod not in later):
        message = (
            f"Evicting {join_truncated(pods)}, as far as disruption budgets allow."
            if evicts
            else (
                f"Waiting for {join_truncated(pods)} to end. Set driver.upgrade.evict to evict "
                "them."
            )
        )
        return UpgradePlan(
            record,
            _not_yet("WaitingForPods", message),
            release=record.step == "Releasing",
            evict=pods if evicts else (),
        )
    if record.step == "Releasing" and node.answers("DriverReleased"):
        record = replace(record, driver=build, step="Swapping", since=int(node.now))
        message = f"Starting {build}." if build else "Removing the driver."
        return UpgradePlan(record, _not_yet("Swapping", message), release=True)
    record = replace(record, step="Releasing", gpus=max(record.gpus, node.ready_gpus))
    message = "Waiting for the node's agent to let go of the driver."
    return UpgradePlan(record, _not_yet("Releasing", message), release=True)


def _settle(node: NodeUpgradeInput, record: UpgradeState) -> UpgradePlan:
    """Sees the recorded driver through to validation. This is also how a change is called off."""
    build, pod = record.driver, node.pod or Progress()
    if record.step in ("Draining", "Releasing"):
        record = replace(record, step="Swapping", since=int(node.now))
    if build is None:
        removing = UpgradePlan(record, _not_yet("Swapping", "Removing the driver."), release=True)
        return removing if node.pod else UpgradePlan()
    doubt = (
        _why_not_validated(node, build, record.gpus)
        if pod.ready
        else pod.trouble or "Its pod is starting."
    )
    if not doubt or (pod.ready and record.step == "Idle" and record.good == build):
        settled = condition(DRIVER_ROLLOUT, True, "UpToDate", f"The node runs {build}.")
        return UpgradePlan(UpgradeState(driver=build, good=build), settled)
    if pod.reason == CRASHED and node.status.host.secure_boot:
        doubt += " Secure Boot is on, so only a signed module loads: turn it off, or use one."
    waiting = _not_yet(pod.reason or "Starting", f"Waiting for {build}. {doubt}")
    if record.step == "Idle":
        return UpgradePlan(record, waiting)
    release = not pod.ready and not node.gpu_pods
    left = record.since + node.settings.upgrade.timeout_seconds - node.now
    if record.step == "Swapping" and pod.reason not in (CRASHED, NO_SUBSCRIPTION) and left > 0:
        return UpgradePlan(record, waiting, release, delay=left)
    message = f"The rollout has stopped at {build}. {doubt} Repair that, or revert the policy."
    return UpgradePlan(replace(record, step="Failed"), _not_yet("Failed", message), release)


def _why_not_validated(node: NodeUpgradeInput, build: DriverSpec, gpus: int) -> str:
    """What is still missing for `build` to count as validated."""
    driver = node.status.driver
    if not (driver and node.answers("Loaded", NOT_IN_DRIVER)):
        return f"The agent has not taken it up. {node.said(DRIVER_READY).message}".strip()
    if build.version and not f"{driver.version}.".startswith(f"{build.version}."):
        return f"The agent finds version {driver.version}."
    if node.ready_gpus < gpus:
        why = next((gpu.message for gpu in node.status.gpus if gpu.state != "Ready"), "")
        return f"{node.ready_gpus} GPUs are Ready, of {gpus} before. {why}".strip()
    return ""


def _not_yet(reason: str, message: str) -> Condition:
    return condition(DRIVER_ROLLOUT, False, reason, message)
