"""Where the CDI spec and the CDI hook live on a node."""

from typing import NamedTuple

CDI_SPEC = "/run/cdi/gpuyard.json"


class Place(NamedTuple):
    """A directory for the hook's versions, which is tried only on nodes that have `base`."""

    base: str
    name: str

    @property
    def path(self) -> str:
        return f"{self.base}/{self.name}"


# In order of preference. Hardened nodes mount /var and /run with noexec, and GKE's
# Container-Optimized OS also has a read-only /opt.
PLACES = (
    Place("/var/lib", "gpuyard/cdi-hook"),
    Place("/run", "gpuyard/cdi-hook"),
    Place("/home/kubernetes/bin", "gpuyard-cdi-hook"),
    Place("/opt", "gpuyard-cdi-hook"),
)
