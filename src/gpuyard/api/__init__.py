"""gpuyard's Kubernetes resources and the names that users see."""
