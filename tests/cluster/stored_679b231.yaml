# Objects as commit 679b231 encoded them, with every field of its three schemas filled, and the
# annotations that its controller wrote. Clusters hold such objects, so never edit this file.
apiVersion: gpuyard.io/v1alpha1
kind: GpuPolicy
metadata:
  name: released
spec:
  nodeSelector:
    team: research
  priority: 10
  injection: cdi
  driver:
    source: container
    version: 580.178.04
    image: registry.example/driver
    imagePullSecrets:
    - registry
    precompiled: true
    kernelModule: open
    graceSeconds: 30
    upgrade:
      maxUnavailable: 25%
      evict: true
      timeoutSeconds: 600
  mig:
    strategy: single
    layout: mine
    layouts:
      mine:
      - devices: all
        mig-enabled: false
        device-filter: '0x233010DE'
      - devices:
        - 0
        - 1
        mig-enabled: true
        mig-devices:
          3g.40gb: 2
        device-filter:
        - '0x233010DE'
        - '0x233110DE'
    evict: true
    reboot: true
  sharing:
  - resource: nvidia.com/gpu
    replicas: 4
    gpus:
    - 2
    - GPU-8f2c1d6e-5b7a-4c3d-9e1f-0a2b3c4d5e6f
    rename: nvidia.com/gpu.shared
    limitOne: true
    placement: packed
  exclude:
  - 7
  - GPU-9f2c1d6e-5b7a-4c3d-9e1f-0a2b3c4d5e6f
status:
  conditions:
  - type: Ready
    status: 'False'
    reason: Applying
    message: The cause.
    lastTransitionTime: '2026-01-01T00:00:00Z'
    observedGeneration: 1
  nodes: 3
  applied: 2
---
apiVersion: gpuyard.io/v1alpha1
kind: GpuNode
metadata:
  name: released
spec:
  releaseDriver: true
  maintenance: true
  onDemand:
    GPU-8f2c1d6e-5b7a-4c3d-9e1f-0a2b3c4d5e6f:
      mig: true
      slices:
        3g.40gb: 1
  quarantine:
    GPU-8f2c1d6e-5b7a-4c3d-9e1f-0a2b3c4d5e6f:
      by: alice
      time: '2026-01-01T00:00:00Z'
      reason: ticket 12
  released:
    GPU-8f2c1d6e-5b7a-4c3d-9e1f-0a2b3c4d5e6f:
      by: alice
      time: '2026-01-01T00:00:00Z'
      reason: ticket 12
  distrustedFaults:
  - Xid79
status:
  conditions:
  - type: Ready
    status: 'False'
    reason: NoUsableGpu
    message: The cause.
    lastTransitionTime: '2026-01-01T00:00:00Z'
    observedGeneration: 1
  summary: 1 x NVIDIA H100 80GB HBM3
  gpus:
  - address: 0000:3b:00.0
    state: Unusable
    reason: Xid79
    message: The cause.
    index: 0
    uuid: GPU-8f2c1d6e-5b7a-4c3d-9e1f-0a2b3c4d5e6f
    product: NVIDIA H100 80GB HBM3
    memoryMib: 81559
    numaNode: 1
    fault: Xid79
    faultSince: 1767225600
    pciId: 10de:2330
    pciSubsystemId: 10de:16c1
    computeCapability: '9.0'
    mig: pending-off
    instances:
    - id: 2
      profile: 3g.40gb
      start: 4
      size: 4
      slices:
      - uuid: MIG-1a2b3c4d-5e6f-4a7b-8c9d-0e1f2a3b4c5d
        name: 3g.40gb
        id: 0
        computeSlices: 3
        multiprocessors: 60
    withheld:
      MIG-1a2b3c4d-5e6f-4a7b-8c9d-0e1f2a3b4c5d: Xid94
  profiles:
    NVIDIA H100 80GB HBM3:
    - name: 3g.40gb
      id: 9
      computeSlices: 3
      size: 4
      starts:
      - 0
      - 4
      maxCount: 2
      memoryMib: 40448
      multiprocessors: 60
      copyEngines: 3
      decoders: 3
      encoders: 1
      jpegEngines: 3
      ofaEngines: 1
  driver:
    version: 580.178.04
    cudaVersion: '13.0'
    root: /run/nvidia/driver
  host:
    osId: rhcos
    osVersion: '4.18'
    ostreeVersion: 418.94.202501221327-0
    kernel: 5.14.0-427.50.1.el9_4.x86_64
    secureBoot: true
    nvidiaDefaultRuntime: /etc/containerd/config.toml
  policy:
    name: released
    generation: 1
  layout:
    name: mine
    state: rebooting
    message: The cause.
    blockedBy:
    - default/train
    generation: 1
  resources:
    nvidia.com/gpu: 1
  holders:
    MIG-1a2b3c4d-5e6f-4a7b-8c9d-0e1f2a3b4c5d:
    - default/train
  withdrawals:
  - resource: nvidia.com/gpu
    count: 1
    id: a1b2c3
  injection: cdi
  agentVersion: 0.1.0
---
apiVersion: gpuyard.io/v1alpha1
kind: GpuPool
metadata:
  name: released-eks
  annotations:
    gpuyard.io/deleting: '2026-01-01T00:00:00Z'
spec:
  provider: eks
  instanceType: p5.48xlarge
  max: 8
  min: 1
  scaler: cluster-autoscaler
  priority: 5
  idleTimeout: 10m
  bootTimeout: 1h30m
  retry: 2
  labels:
    team: research
  taints:
  - key: dedicated
    value: gpu
    effect: NoExecute
  zones:
  - a
  - b
  spot: true
  diskGib: 200
  adopt:
  - existing
  eks:
    cluster: prod
    region: us-east-1
    subnets:
    - subnet-1
    ami: ami-1
    sshKey: ops
    nodeRole: arn:aws:iam::123456789012:role/nodes
status:
  conditions:
  - type: CanGrow
    status: 'False'
    reason: BackingOff
    message: The cause.
    lastTransitionTime: '2026-01-01T00:00:00Z'
    observedGeneration: 1
  size: 3
  ready: 2
  arriving: 1
  groups:
  - name: existing
    zone: a
    size: 3
    labels:
      team: research
    taints:
    - key: dedicated
      value: gpu
      effect: NoExecute
    arriving: 1
    orderedAt: 1767225600
    failures: 2
    failedAt: 1767225601
    retryAt: 1767226200
    reason: OutOfStock
    message: The cause.
  shape:
    gpus: 8
    product: NVIDIA H100 80GB HBM3
    gpuMemoryMib: 81559
    allocatable:
      cpu: 191450
      memory: 2199023255552
      pods: 100
    pciId: 10de:2330
    computeCapability: '9.0'
    profiles:
    - name: 3g.40gb
      id: 9
      computeSlices: 3
      size: 4
      starts:
      - 0
      - 4
      maxCount: 2
      memoryMib: 40448
      multiprocessors: 60
      copyEngines: 3
      decoders: 3
      encoders: 1
      jpegEngines: 3
      ofaEngines: 1
  offer:
    nvidia.com/gpu: 8
  kept:
    released: A pod keeps it.
  failedBoots: 1
  bootFailure: No driver.
  retry: 2
---
apiVersion: gpuyard.io/v1alpha1
kind: GpuPool
metadata:
  name: released-aks
spec:
  provider: aks
  instanceType: Standard_ND96isr_H100_v5
  max: 8
  min: 1
  scaler: cluster-autoscaler
  priority: 5
  idleTimeout: 10m
  bootTimeout: 1h30m
  retry: 2
  labels:
    team: research
  taints:
  - key: dedicated
    value: gpu
    effect: NoExecute
  zones:
  - a
  - b
  spot: true
  diskGib: 200
  adopt:
  - existing
  aks:
    cluster: prod
    resourceGroup: group
    subscription: 00000000-0000-0000-0000-000000000000
    nodeSubnet: /subnets/nodes
    podSubnet: /subnets/pods
    maxPods: 50
    kubernetesVersion: '1.34'
    osSku: AzureLinux
    driver: gpuyard
---
apiVersion: gpuyard.io/v1alpha1
kind: GpuPool
metadata:
  name: released-openshift
spec:
  provider: openshift
  instanceType: g5.xlarge
  max: 1
---
apiVersion: gpuyard.io/v1alpha1
kind: GpuPool
metadata:
  name: released-sandbox
spec:
  provider: sandbox
  instanceType: l4:1
  max: 1
---
apiVersion: v1
kind: Node
metadata:
  name: released
  labels:
    nvidia.com/gpu.deploy.device-plugin: 'false'
    nvidia.com/gpu.deploy.mig-manager: 'false'
  annotations:
    gpuyard.io/migrated: '{"nvidia.com/gpu.deploy.device-plugin":"true","nvidia.com/gpu.deploy.mig-manager":null}'
    gpuyard.io/driver: '{"driver":{"version":"580.178.04","image":"registry.example/driver","precompiled":true,"kernelModule":"open"},"good":{"version":"570.195.03","image":"registry.example/old","precompiled":true,"kernelModule":"proprietary"},"step":"Swapping","since":1767225600,"gpus":8}'
    cluster-autoscaler.kubernetes.io/scale-down-disabled: 'true'
    karpenter.sh/do-not-disrupt: 'true'
    gpuyard.io/shielded: cluster-autoscaler.kubernetes.io/scale-down-disabled,karpenter.sh/do-not-disrupt
    gpuyard.io/cordoned: 'true'
    gpuyard.io/next-kernel: 6.8.0-60-generic
    gpuyard.io/arrived: '2026-01-01T00:00:00Z'
spec:
  unschedulable: true
