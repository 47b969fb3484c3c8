"""The part of a GpuPool that only one provider understands."""
