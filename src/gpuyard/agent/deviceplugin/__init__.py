"""Advertises the node's GPUs to kubelet through the device plugin API."""
