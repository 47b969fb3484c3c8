"""Controllers that react to GPU faults across the cluster."""
