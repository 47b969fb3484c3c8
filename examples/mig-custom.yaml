# For A100 and H100 80 GB. Card 0 is cut into seven slices of two pods each; the rest stay whole.
apiVersion: gpuyard.io/v1alpha1
kind: GpuPolicy
metadata:
  name: notebooks
spec:
  nodeSelector:
    pool: notebooks
  priority: 20
  mig:
    layout: first-card-small
    layouts:
      first-card-small:
        - devices: all
          mig-enabled: false
        - devices: [0]
          mig-enabled: true
          mig-devices:
            1g.10gb: 7
  sharing:
    - resource: nvidia.com/mig-1g.10gb
      replicas: 2
      rename: nvidia.com/mig-1g.10gb.shared
