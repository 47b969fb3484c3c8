"""Simulated NVIDIA GPUs: fake NVML and CUDA libraries, driver files, sysfs and procfs."""
