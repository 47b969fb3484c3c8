"""The objects that put gpuyard on a cluster."""
