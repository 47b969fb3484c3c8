# Cuts every card into small, medium and large slices, offered as nvidia.com/mig-PROFILE.
apiVersion: gpuyard.io/v1alpha1
kind: GpuPolicy
metadata:
  name: inference
spec:
  nodeSelector:
    pool: inference
  priority: 20
  mig:
    layout: all-balanced
