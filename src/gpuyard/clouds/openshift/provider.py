"""The registry's entry for pools on OpenShift on AWS."""

from gpuyard.clouds.openshift.provision.provisioner import OpenShiftProvisioner
from gpuyard.clouds.openshift.scaling import OpenShiftNodeGroups
from gpuyard.clouds.provider import Provider


class OpenShiftProvider(Provider):
    """The two classes that scale and provision pools on OpenShift on AWS."""

    node_groups = OpenShiftNodeGroups
    provisioner = OpenShiftProvisioner
