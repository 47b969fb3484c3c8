"""Adapters for the local machine: sysfs, procfs, the driver's files, NVML and CUDA."""
