"""The adapter for the Kubernetes API server."""
