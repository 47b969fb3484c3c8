"""A small clean file of each format, and what gpuyard makes of such a file."""

from msgspec.structs import replace

from gpuyard.config import files, policies
from gpuyard.kube import kubeconfig
from gpuyard.nvidia import importer, mig_parted
from gpuyard.replay import trace

POLICY = """\
apiVersion: gpuyard.io/v1alpha1
kind: GpuPolicy
metadata:
  name: notebooks
  annotations: {owner: Zoë}
spec:
  nodeSelector: {pool: notebooks}
  driver: {version: "580.178.04", upgrade: {maxUnavailable: 25%}}
  mig:
    layout: small
    layouts:
      small:
        - {devices: [0], mig-enabled: true, mig-devices: {1g.10gb: 7}}
  sharing:
    - {resource: nvidia.com/gpu, replicas: 4, gpus: [1]}
  exclude: [7]
"""
POOL = """\
apiVersion: gpuyard.io/v1alpha1
kind: GpuPool
metadata: {name: gpus}
spec:
  provider: eks
  instanceType: g5.xlarge
  max: 3
  idleTimeout: 90s
  labels: {team: ml}
  taints: [{key: gpu, effect: NoSchedule}]
  zones: [a, b]
  eks: {cluster: mine}
"""
MIG_PARTED = """\
version: v1
mig-configs:
  mixed:
    - devices: [0, 1]
      device-filter: ["0x233010DE"]
      mig-enabled: true
      mig-devices: {1g.10gb: 2, 3g.40gb: 1}
"""
PLUGIN = """\
version: v1
flags:
  migStrategy: mixed
sharing:
  timeSlicing:
    renameByDefault: true
    resources:
      - {name: nvidia.com/gpu, replicas: 4, devices: all}
"""
VALUES = """\
mig:
  strategy: mixed
driver:
  version: "580.178.04"
  upgradePolicy: {maxParallelUpgrades: 2, maxUnavailable: 25%}
migManager:
  config: {default: all-disabled}
devicePlugin:
  env: [{name: PASS_DEVICE_SPECS, value: "true"}]
  config:
    create: true
    name: plugin
    default: any
    data:
      any: "flags: {migStrategy: mixed}"
"""
CLUSTER_POLICY = """\
apiVersion: nvidia.com/v1
kind: ClusterPolicy
metadata: {name: cluster-policy}
spec:
  mig: {strategy: single}
  cdi: {enabled: true}
  driver:
    repository: registry.example/nvidia
    image: driver
    version: "580.178.04"
    imagePullSecrets: [login]
"""
KUBECONFIG = """\
current-context: Zoë
contexts:
  - {name: Zoë, context: {cluster: a, user: a, namespace: team}}
clusters:
  - name: a
    cluster: {server: "https://a.invalid"}
users:
  - {name: a, user: {tokenFile: token}}
"""
TRACE = "name,submit,duration,gpu\nZoë,120,3750.5,2g.20gb\nb,420,60,0.25\n"
OPENB = (
    "name,num_gpu,gpu_milli,creation_time,deletion_time,scheduled_time\n"
    "Zoë,1,460,10,100,30\nb,8,1000,20,50,20\n"
)


def _manifests(path):
    return policies.manifests(files.read(path))


def _imported(path):
    return importer.translate(files.read(path)).policies


def _connection(path):
    found = kubeconfig.load(path)
    return found.server, found.namespace


def _jobs(path):
    found = trace.read(files.text_of(path, trace.MAX_BYTES, "CSV"), str(path))
    return [replace(job, line=0) for job in found.jobs]


YAML = {
    "policy": (POLICY, _manifests),
    "pool": (POOL, _manifests),
    "mig-parted": (MIG_PARTED, mig_parted.read),
    "plugin": (PLUGIN, _imported),
    "values": (VALUES, _imported),
    "ClusterPolicy": (CLUSTER_POLICY, _imported),
    "kubeconfig": (KUBECONFIG, _connection),
}
CSV = {"trace": (TRACE, _jobs), "openb": (OPENB, _jobs)}
ALL = YAML | CSV
