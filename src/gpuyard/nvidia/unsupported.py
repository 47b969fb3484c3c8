"""Why settings of NVIDIA's stack have no place in a policy, by patterns of their keys."""

from gpuyard.nvidia.settings import Reason


def _matters(text: str, patterns: str) -> dict[str, Reason]:
    return dict.fromkeys(patterns.split(), Reason(text))


def _needless(text: str, patterns: str) -> dict[str, Reason]:
    return dict.fromkeys(patterns.split(), Reason(text, matters=False))


_ROOT = "if the driver is in no usual place, give `gpuyard install --driver-root`."
_INJECTION = "gpuyard picks CDI or mounts for each node's runtime; spec.injection overrides it."
_GPU_DIRECT = (
    "gpuyard loads no modules for GPUDirect RDMA, GPUDirect Storage or GDRCopy. Install them with "
    "a driver on the host; spec.extraDevices gives their device nodes to pods."
)
_LABELS = "the agent writes the node labels itself."
_PODS = "it is about NVIDIA's own pods, which gpuyard does not run."
_PULL = "give gpuyard's own with `gpuyard install --image-pull-secret`."
_RETRIES = "the agent reports a missing driver, and tries again."

CONFIG = {
    **_matters(_ROOT, "flags.nvidiaDriverRoot flags.nvidiaDevRoot"),
    **_matters("a node without IMEX channels still offers its GPUs.", "imex.required"),
    **_matters(
        "NVIDIA's plugin ignores it and shares every device, and so does the policy. "
        "To make it count, set `gpus` on the sharing rule.",
        "sharing.timeSlicing.resources*.devices",
    ),
    **_matters(
        "NVIDIA's plugin ignores it, and so does the policy. "
        "To make it count, set `rename` on the sharing rule.",
        "sharing.timeSlicing.resources*.rename",
    ),
    **_needless("NVIDIA's plugin ignores it too.", "resources"),
    **_needless(
        _INJECTION,
        "flags.plugin.passDeviceSpecs flags.plugin.device*Strategy flags.plugin.cdi* "
        "flags.plugin.nvidiaCTKPath flags.plugin.containerDriverRoot",
    ),
    **_needless(_LABELS, "flags.gfd flags.useNodeFeatureAPI"),
    **_needless(_RETRIES, "flags.failOnInitError"),
    **_needless(_PODS, "flags.mpsRoot flags.deviceDiscoveryStrategy"),
}

PLUGIN_CHART = {
    **_matters(_ROOT, "nvidiaDriverRoot nvidiaDevRoot"),
    **_matters("the agent runs on every node that has an NVIDIA card.", "affinity"),
    **_needless(_INJECTION, "compatWithCPUManager device*Strategy cdi runtimeClassName"),
    **_needless(_LABELS, "gfd nfd"),
    **_needless(_RETRIES, "failOnInitError"),
    **_needless(_PULL, "imagePullSecrets"),
    **_needless(
        _PODS,
        "*Override allowDefaultNamespace image updateStrategy pod* securityContext resources "
        "tolerations priorityClassName mps",
    ),
}

DRIVER = {
    **_matters(_GPU_DIRECT, "rdma gds gdrcopy"),
    **_matters(
        "the driver's pod gets no package mirror or certificates from gpuyard. "
        "Use a precompiled image, or build them into your own.",
        "repoConfig certConfig",
    ),
    **_matters("gpuyard passes no options to the kernel modules.", "kernelModuleConfig"),
    **_matters("gpuyard passes nothing more to the driver's pod.", "env secretEnv args"),
    **_needless("it has no effect without a licence.", "licensingConfig.nlsEnabled"),
    **_matters("gpuyard does not set up vGPU.", "licensingConfig.* virtualTopology*"),
    **_matters("an upgrade moves GPU pods only, and drains no node.", "upgradePolicy.drain"),
    **_matters(
        "gpuyard uses the eviction API, and waits for as long as a disruption budget says no.",
        "upgradePolicy.*odDeletion",
    ),
    **_matters("gpuyard has no step that waits for chosen pods.", "upgradePolicy.waitFor*"),
    **_needless("spec.driver.upgrade.timeoutSeconds limits the start.", "*Probe"),
    **_needless(
        "gpuyard shapes the driver's pod itself.",
        "manager imagePullPolicy resources hostNetwork labels annotations tolerations "
        "priorityClassName podSecurityContext",
    ),
}

OPERATOR = {
    **{f"driver.{pattern}": reason for pattern, reason in DRIVER.items()},
    **_needless("no NVIDIADriver is made from it.", "driver.nvidiaDriverCRD"),
    **_matters(_GPU_DIRECT, "gds gdrcopy"),
    **_matters("gpuyard gives GPUs to containers, not to virtual machines.", "sandboxWorkloads"),
    **_needless(
        "it serves only sandboxWorkloads.",
        "vgpuManager vgpuDeviceManager vfioManager kataManager *andboxDevicePlugin",
    ),
    **_matters("gpuyard does not manage confidential computing.", "ccManager"),
    **_matters("gpuyard offers GPUs through a device plugin, not DRA.", "gpuCluster"),
    **_needless("it serves only gpuCluster.", "draDriver"),
    **_matters("import reads no objects from here. Give them as files.", "extraObjects"),
    **_matters(
        "gpuyard has no such variable or flag.", "devicePlugin.env devicePlugin.args migManager.env"
    ),
    **_matters("the agent exports a fixed set of metrics.", "dcgmExporter.config"),
    **_matters("give `gpuyard install --service-monitor`.", "dcgmExporter.serviceMonitor"),
    **_matters("gpuyard stops no services on the host.", "migManager.gpuClientsConfig"),
    **_matters("the chart makes no ConfigMap of it unless `create` is true.", "*.config.data"),
    **_needless("the agent exports the metrics itself.", "dcgm dcgmExporter.* nodeStatusExporter"),
    **_needless(_LABELS, "gfd nfd node-feature-discovery"),
    **_needless("gpuyard needs no container toolkit, and leaves the runtime alone.", "toolkit"),
    **_needless("the agent validates each GPU itself.", "validator"),
    **_needless(_INJECTION, "cdi"),
    **_needless("`gpuyard install` detects the platform.", "platform"),
    **_matters(
        "gpuyard takes the kubelet's directory from the platform.", "hostPaths.kubeletRootDir"
    ),
    **_needless(_ROOT, "hostPaths.*"),
    **_needless(
        _PODS,
        "operator daemonsets psa psp clusterPolicy devicePlugin.mps "
        + " ".join(
            f"{part}.{key}"
            for part in ("devicePlugin", "migManager")
            for key in ("repository", "image*", "version", "resources", "hostNetwork")
        ),
    ),
}
