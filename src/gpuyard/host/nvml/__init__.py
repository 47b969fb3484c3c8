"""NVML, behind a child process: `client` is the parent's side, `worker` and `calls` the child's."""
