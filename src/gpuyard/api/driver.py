"""What the controller keeps on a Node about the driver that it runs there."""

from typing import Literal

from msgspec import field

from gpuyard.api.meta import Model
from gpuyard.api.names import GROUP

# The service account of driver pods, and the value of their name label.
DRIVER = "gpuyard-driver"
# Where the image mounts its files on the node.
DRIVER_ROOT = "/run/nvidia/driver"

# Conditions of a GpuNode.
DRIVER_ROLLOUT = "DriverRollout"
NEXT_KERNEL = "NextKernel"

# Annotations of a Node. The first holds a Record, and the last is for users to set.
UPGRADE_STATE_ANNOTATION = f"{GROUP}/driver"
# Driver images that the node could not pull, and for which it uses another tag.
UNPULLED_IMAGES_ANNOTATION = f"{GROUP}/unpulled-images"
NEXT_KERNEL_ANNOTATION = f"{GROUP}/next-kernel"

Step = Literal["Idle", "Draining", "Releasing", "Swapping", "Failed"]


class DriverSpec(Model, frozen=True, kw_only=True):
    """All that makes one driver differ from another. Nothing else ever causes a swap.

    `version` is empty where an image's tag or digest alone names the driver.
    """

    version: str
    image: str = ""
    precompiled: bool = False
    kernel_module: str = "auto"

    def __str__(self) -> str:
        return f"driver {self.version or self.image}"


class UpgradeState(Model, frozen=True, kw_only=True):
    """`driver` is what the pod must run, or None while it is being removed.

    `good` is the last one that was validated. `since` is when the swap began, in seconds since
    1970, and `gpus` how many were Ready before it.
    """

    driver: DriverSpec | None = None
    last_validated: DriverSpec | None = field(default=None, name="good")
    step: Step = "Idle"
    since: int = 0
    gpus: int = 0


def is_pinned(image: str) -> bool:
    """Whether the reference has a tag or a digest. Otherwise a tag is made for each node."""
    return "@" in image or ":" in image.rpartition("/")[2]
