"""Controllers for single Nodes and GpuNodes whose agent cannot act for itself."""
