"""gpuyard's resources on a bare control plane, with nothing that acts on them."""

from contextlib import contextmanager

from click.testing import CliRunner

from gpuyard.api import crd
from gpuyard.cli.main import main
from tests.cluster.helpers import Cluster


@contextmanager
def policy_api(control_plane):
    names = [f"crd/{each['metadata']['name']}" for each in crd.definitions()]
    with Cluster(control_plane) as cluster:
        for each in crd.definitions():
            cluster.api("apply", each)
        try:
            control_plane.kubectl("wait", "--for=condition=Established", *names)
            yield cluster
        finally:
            control_plane.kubectl("delete", *names)


def apply(cluster, text, *options):
    """Runs `gpuyard apply` on `text`."""
    arguments = ["apply", "--kubeconfig", str(cluster.sandbox.kubeconfig), "-f", "-", *options]
    return CliRunner().invoke(main, arguments, input=text, catch_exceptions=False)
