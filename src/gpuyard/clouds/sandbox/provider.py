"""The registry's entry for pools in a sandbox's simulated cloud."""

from gpuyard.clouds.provider import Provider
from gpuyard.clouds.sandbox.provision.provisioner import SandboxProvisioner
from gpuyard.clouds.sandbox.scaling import SandboxNodeGroups


class SandboxProvider(Provider):
    """The two classes that scale and provision pools in a sandbox's simulated cloud."""

    node_groups = SandboxNodeGroups
    provisioner = SandboxProvisioner
