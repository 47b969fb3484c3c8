"""Names that more than one component must agree on."""

GROUP = "gpuyard.io"
API_VERSION = f"{GROUP}/v1alpha1"
NAMESPACE = "gpuyard-system"

# The agent's DaemonSet, service account and field manager.
AGENT = "gpuyard-agent"
AGENT_PORT = 9400
# The controller's Deployment, service account, Lease and field manager.
CONTROLLER = "gpuyard-controller"
CONTROLLER_PORT = 9401
# The Secret with the token that opens the pod names in the metrics, and where agents mount it.
METRICS_SECRET = "gpuyard-metrics"
METRICS_SECRET_MOUNT = "/etc/gpuyard/metrics"

GPU_RESOURCE = "nvidia.com/gpu"

# On a node with no NVIDIA card, where it keeps the agent away. The value is the ID of the boot
# during which the agent looked.
NO_GPU_LABEL = f"{GROUP}/no-gpu"
# NoSchedule, for the seconds in which an agent stops.
STOPPING_TAINT = f"{GROUP}/agent-stopping"
SIMULATED_LABEL = f"{GROUP}/simulated"
# On placeholder pods, with the ID of their withdrawal.
PLACEHOLDER_LABEL = f"{GROUP}/placeholder"
PLACEHOLDER_PREFIX = "placeholder-"
PLACEHOLDER_PRIORITY = "gpuyard-placeholder"

LAYOUT_LABEL = "nvidia.com/mig.config"
LAYOUT_STATE_LABEL = "nvidia.com/mig.config.state"

# On the nodes of a pool, and as a tag on what `pool create` made. The value is the pool's name.
POOL_LABEL = f"{GROUP}/pool"
# NoSchedule, until a new node has its GPUs allocatable. cluster-autoscaler knows the prefix.
STARTUP_TAINT = "startup-taint.cluster-autoscaler.kubernetes.io/gpuyard"
# NoSchedule, on a node that the scaler is about to delete.
LEAVING_TAINT = f"{GROUP}/leaving"
# Its value once the cloud may have been told. The controller then never lifts it.
LEAVING_FOR_GOOD = "deleting"
# On a pool's node, with the time at which its GPUs were first allocatable.
ARRIVED_ANNOTATION = f"{GROUP}/arrived"
# On a GpuPool, with the time at which `pool delete` began. The controller then leaves it alone.
DELETING_ANNOTATION = f"{GROUP}/deleting"

# NVIDIA's GPU Operator runs its device plugin on nodes where this label is "true".
OPERATOR_PLUGIN_LABEL = "nvidia.com/gpu.deploy.device-plugin"
