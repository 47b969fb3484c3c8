"""Pools on OpenShift on AWS. A pool has one MachineSet in each zone.

All requests go to the cluster's own Machine API, so gpuyard needs no AWS credentials.
"""
