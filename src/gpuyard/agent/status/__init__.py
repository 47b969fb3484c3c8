"""What the agent reports: the GpuNode's status, the Node's labels, and Events."""
