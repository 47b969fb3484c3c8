# Four pods to each T4. They share its memory and its faults.
apiVersion: gpuyard.io/v1alpha1
kind: GpuPolicy
metadata:
  name: shared-t4
spec:
  nodeSelector:
    nvidia.com/gpu.product: Tesla-T4
  priority: 10
  sharing:
    - resource: nvidia.com/gpu
      replicas: 4
      limitOne: true
