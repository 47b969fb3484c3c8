"""The agent's observers. Each watches one source, such as NVML or kubelet, and changes nothing."""
