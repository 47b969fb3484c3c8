"""Finds the agent pools that belong to one pool, for scaling and for provisioning."""

from gpuyard.api.pool import PoolSpec
from gpuyard.clouds.aks import settings
from gpuyard.clouds.aks.agentpool import AgentPool, AgentPoolState
from gpuyard.clouds.aks.arm import Arm
from gpuyard.errors import UsageError


class AksPool:
    """One GpuPool's agent pools: those that it adopts, or else the one that is named after it."""

    def __init__(self, name: str, spec: PoolSpec) -> None:
        if spec.aks is None:
            raise UsageError(
                f"The pool {name} does not say which AKS cluster it is in.",
                "Give --cluster, --resource-group and --subscription.",
            )
        self.name, self.spec = name, spec
        self.arm = Arm(spec.aks)
        own = (settings.agent_pool_name(name),)
        self.agent_pools = {each: AgentPool(self.arm, each) for each in spec.adopt or own}

    async def read(self) -> dict[str, AgentPoolState]:
        """Return the state of each agent pool that exists and belongs to this pool, by name."""
        found = {name: await pool.read() for name, pool in self.agent_pools.items()}
        return {
            name: observed for name, observed in found.items() if observed and self.owns(observed)
        }

    def owns(self, observed: AgentPoolState) -> bool:
        """Whether the agent pool is adopted or has this pool's tag. Its name proves nothing."""
        tag = observed.properties.get("tags", {}).get(settings.POOL_TAG)
        return bool(self.spec.adopt) or tag == self.name
