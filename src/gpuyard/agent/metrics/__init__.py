"""The node's metrics: those of dcgm-exporter, under its names, and gpuyard's own."""
