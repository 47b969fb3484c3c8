"""The registry's entry for pools on Amazon EKS."""

from gpuyard.clouds.eks.provision.provisioner import EksProvisioner
from gpuyard.clouds.eks.scaling import EksNodeGroups
from gpuyard.clouds.provider import Provider


class EksProvider(Provider):
    """The two classes that scale and provision pools on Amazon EKS."""

    node_groups = EksNodeGroups
    provisioner = EksProvisioner
