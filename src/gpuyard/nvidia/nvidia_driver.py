"""Translates the driver settings of a ClusterPolicy, its Helm values or an NVIDIADriver."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from gpuyard.api.policy import BUDGET, DRIVER_VERSION, DriverSettings, Upgrade
from gpuyard.nvidia.settings import Settings

_REPOSITORY = "nvcr.io/nvidia"
_IMAGE = "driver"
_Count = Annotated[int, Meta(ge=0)]


def driver(settings: Settings, *, upgrades: bool) -> DriverSettings:
    """Returns a policy's driver settings. `upgrades` is the default for `autoUpgrade`."""
    version = settings.take("version", of=str, default="")
    if version and not re.fullmatch(DRIVER_VERSION, version):
        why = "gpuyard picks the image by version and node. Set spec.driver.version, as 580.178.04."
        settings.warn("version", why=why)
        version = ""
    module = settings.take("kernelModuleType", of=Literal["auto", "open", "proprietary"])
    if not module and settings.take("useOpenKernelModules", of=bool):
        module = "open"
    return DriverSettings(
        version=version,
        image=_image(settings),
        image_pull_secrets=settings.take("imagePullSecrets", of=tuple[str, ...], default=()),
        precompiled=settings.take("usePrecompiled", of=bool, default=False),
        kernel_module=module or "auto",
        upgrade=_upgrade(settings.under("upgradePolicy"), upgrades),
    )


def _image(settings: Settings) -> str:
    repository = settings.take("repository", of=str, default="")
    image = settings.take("image", of=str, default=_IMAGE)
    if repository or "/" not in image:
        image = f"{repository or _REPOSITORY}/{image}"
    untagged = re.sub(r"(:[^/@]*)?(@.*)?$", "", image, count=1)
    if untagged != image:
        why = "its tag or digest is left out: gpuyard makes the tag from spec.driver.version."
        settings.warn("image", why=why)
    return "" if untagged == f"{_REPOSITORY}/{_IMAGE}" else untagged


def _upgrade(settings: Settings, default: bool) -> Upgrade:
    # The operator deletes GPU pods, but only in an automatic upgrade and after any wait.
    evict = settings.take("autoUpgrade", of=bool, default=default)
    if settings.at("autoUpgrade").value is False:
        why = "gpuyard rolls out any change of version, but waits for each node's GPU pods to end."
        settings.warn("autoUpgrade", why=why)
    if settings.at("waitForCompletion", "podSelector").value:
        why = "gpuyard cannot wait for some pods only, so it waits for all GPU pods to end."
        settings.warn("waitForCompletion", why=why)
        evict = False
    elif settings.at("waitForCompletion", "timeoutSeconds").value == 0:
        settings.take("waitForCompletion", "timeoutSeconds", of=int)
    return Upgrade(max_unavailable=_budget(settings), evict=evict)


def _budget(settings: Settings) -> int | str:
    """Combines the operator's `maxParallelUpgrades` and `maxUnavailable` into one limit."""
    parallel: int = settings.take("maxParallelUpgrades", of=_Count, default=1)
    most = str(settings.take("maxUnavailable", of=str, default="25%"))
    if not re.fullmatch(BUDGET, most):
        settings.warn("maxUnavailable", why="gpuyard needs 1 or more, or 1% to 100%. It is now 1.")
        return 1
    if not most.endswith("%"):
        return min(int(most), parallel or int(most))
    if parallel > 1:
        why = f"a policy has one limit: the {parallel} nodes of maxParallelUpgrades, not {most}."
        settings.warn("maxUnavailable", why=why)
    return parallel or most
