"""A local cluster with real Kubernetes and simulated GPUs."""
