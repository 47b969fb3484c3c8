# Pins the driver of nodes that bring none. A policy wins whole, so repeat this in any other.
apiVersion: gpuyard.io/v1alpha1
kind: GpuPolicy
metadata:
  name: default
spec:
  driver:
    version: "580.178.04"
    upgrade:
      maxUnavailable: 25%
