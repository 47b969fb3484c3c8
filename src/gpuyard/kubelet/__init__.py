"""The adapter for kubelet's device-plugin and pod-resources sockets."""
