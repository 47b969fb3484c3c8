"""AWS for tests: moto on a loopback port, behind a layer that does what moto leaves out."""

from tests.clouds.eks.rig import CLUSTER, REGION, Rig, rig

__all__ = ["CLUSTER", "REGION", "Rig", "rig"]
