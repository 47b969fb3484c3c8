"""The adapters for a machine: sysfs, procfs, the driver's files, NVML and CUDA."""
