"""Plumbing that knows nothing of GPUs or Kubernetes: time, retries, queues, files and text."""
