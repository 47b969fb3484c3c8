# Prometheus alerting rules for gpuyard. `promtool test rules alerts.test.yaml` checks them.
groups:
  - name: gpuyard
    rules:
      - alert: GpuUnhealthy
        # Long enough for a fabric to start, or for a GPU to pass its test and return.
        expr: gpuyard_gpu_healthy == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.pci_bus_id }} of {{ $labels.Hostname }} has a fault.
          description: "`gpuyard status` gives the cause and the next step."

      - alert: MostGpusUnhealthy
        expr: avg(gpuyard_gpu_healthy) < 0.5 and count(gpuyard_gpu_healthy == 0) >= 4
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of the cluster's GPUs are healthy.
          description: Look for a cause that they share, such as a new driver or the cooling.

      - alert: GpuHardwareXid
        # A code's counter is born at 1, which increase() alone would miss.
        expr: |
          increase(gpuyard_xid_errors_total{kind=~"reset|service"}[15m]) > 0
          or (
            gpuyard_xid_errors_total{kind=~"reset|service"}
            unless gpuyard_xid_errors_total offset 15m
          )
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.pci_bus_id }} of {{ $labels.Hostname }} raised Xid {{ $labels.xid }}.
          description: No application causes this one. `gpuyard status` tells if the GPU has returned.

      - alert: GpuDriverNotReady
        expr: gpuyard_driver_ready == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.Hostname }} has GPUs and no working driver."
          description: "`gpuyard status` gives the cause and the next step."

      - alert: MigLayoutNotApplied
        # Without the state, so that going from pending to failed does not start the wait anew.
        expr: max without (state) (gpuyard_layout_info{state!="success"})
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.Hostname }} has not reached the MIG layout {{ $labels.layout }}."
          description: "`gpuyard status` gives the cause and the next step."

      - alert: MigWithoutSlices
        expr: gpuyard_mig_slices == 0 unless on (Hostname) gpuyard_layout_info
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.pci_bus_id }} of {{ $labels.Hostname }} has MIG on and offers nothing.
          description: Slices do not outlast a reboot. Name a layout, and they are cut at each boot.

      - alert: SharedGpuMemoryNearlyFull
        expr: |
          topk by (UUID, GPU_I_ID) (1, gpuyard_pod_memory_bytes{holder!=""})
          and on (UUID, GPU_I_ID) count by (UUID, GPU_I_ID) (gpuyard_pod_devices) > 1
          and on (UUID, GPU_I_ID)
            DCGM_FI_DEV_FB_FREE / (DCGM_FI_DEV_FB_FREE + DCGM_FI_DEV_FB_USED) < 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.holder }} has {{ $value | humanize1024 }}B of a shared GPU that is nearly full."
          description: Time-slicing does not limit memory. Limit it in the program, or use MIG slices.

      - alert: GpuHeldButIdle
        expr: time() - gpuyard_pod_idle_since_timestamp_seconds > 2 * 3600
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.holder }} holds a GPU of {{ $labels.Hostname }} and does not use it."
          description: It has been idle for over two hours. Deleting the pod frees the GPU.

      - alert: GpuPodNamesUnknown
        expr: gpuyard_pod_names_known == 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: The GPU metrics of {{ $labels.Hostname }} name no pods.
          description: Kubelet's pod-resources socket does not answer. The agent's log says why.

      - alert: GpuMetricsScrapedWithoutToken
        expr: count by (job) (gpuyard_scrape_authorized == 0)
        for: 15m
        labels: {severity: info}
        annotations:
          summary: The job {{ $labels.job }} gets GPU metrics with no pod names.
          description: Have it send the token of the Secret gpuyard-metrics in gpuyard-system.
