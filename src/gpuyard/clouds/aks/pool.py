"""The Provider for AKS."""

from gpuyard.api.pool import PoolSpec
from gpuyard.clouds.aks import settings
from gpuyard.clouds.aks.agentpool import AgentPool, AgentPoolState
from gpuyard.clouds.aks.arm import Arm
from gpuyard.errors import UsageError


class AksPool:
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
        """Leaves out an agent pool that somebody else made under the name that ours would have."""
        found = {name: await pool.read() for name, pool in self.agent_pools.items()}
        return {
            name: observed for name, observed in found.items() if observed and self.owns(observed)
        }

    def owns(self, observed: AgentPoolState) -> bool:
        tag = observed.properties.get("tags", {}).get(settings.POOL_TAG)
        return bool(self.spec.adopt) or tag == self.name
