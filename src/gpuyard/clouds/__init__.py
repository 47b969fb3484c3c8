"""The cloud providers, which create and scale the node groups of a GpuPool."""
