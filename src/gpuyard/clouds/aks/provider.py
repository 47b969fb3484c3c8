"""The registry's entry for pools on Azure AKS."""

from gpuyard.clouds.aks.provision.provisioner import AksProvisioner
from gpuyard.clouds.aks.scaling import AksNodeGroups
from gpuyard.clouds.provider import Provider


class AksProvider(Provider):
    """The two classes that scale and provision pools on Azure AKS."""

    node_groups = AksNodeGroups
    provisioner = AksProvisioner
