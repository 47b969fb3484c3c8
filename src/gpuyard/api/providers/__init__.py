"""The settings in a GpuPool's spec that apply to only one cloud provider."""
