rule_files: [alerts.yaml]

tests:
  - name: a fault that lasts
    input_series:
      - {series: 'gpuyard_gpu_healthy{Hostname="a",pci_bus_id="1"}', values: 1 0x20}
      - {series: 'gpuyard_gpu_healthy{Hostname="a",pci_bus_id="2"}', values: 1x8 0x3 1x9}
    alert_rule_test:
      - {alertname: GpuUnhealthy, eval_time: 10m}
      - {alertname: MostGpusUnhealthy, eval_time: 12m}
      - alertname: GpuUnhealthy
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, Hostname: a, pci_bus_id: "1"}
            exp_annotations:
              summary: GPU 1 of a has a fault.
              description: "`gpuyard status` gives the cause and the next step."

  - name: a fault that most GPUs have
    input_series:
      - {series: 'gpuyard_gpu_healthy{gpu="0"}', values: 1x20}
      - {series: 'gpuyard_gpu_healthy{gpu="1"}', values: 0x20}
      - {series: 'gpuyard_gpu_healthy{gpu="2"}', values: 0x20}
      - {series: 'gpuyard_gpu_healthy{gpu="3"}', values: 0x20}
      - {series: 'gpuyard_gpu_healthy{gpu="4"}', values: 1x9 0x10}
    alert_rule_test:
      - {alertname: MostGpusUnhealthy, eval_time: 9m}
      - alertname: MostGpusUnhealthy
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Only 20% of the cluster's GPUs are healthy.
              description: Look for a cause that they share, such as a new driver or the cooling.

  - name: an Xid of the hardware, the first time and the next
    input_series:
      - series: gpuyard_xid_errors_total{Hostname="a",pci_bus_id="1",xid="79",kind="reset"}
        values: _x5 1x30 2x10
      - series: gpuyard_xid_errors_total{Hostname="a",pci_bus_id="1",xid="31",kind="application"}
        values: 1+1x45
    alert_rule_test:
      - alertname: GpuHardwareXid
        eval_time: 6m
        exp_alerts: &xid
          - exp_labels: {severity: warning, Hostname: a, pci_bus_id: "1", xid: "79", kind: reset}
            exp_annotations:
              summary: GPU 1 of a raised Xid 79.
              description: No application causes this one. `gpuyard status` tells if the GPU has returned.
      - {alertname: GpuHardwareXid, eval_time: 30m}
      - {alertname: GpuHardwareXid, eval_time: 40m, exp_alerts: *xid}

  - name: a driver that never comes, and a kubelet that does not answer
    input_series:
      - {series: 'gpuyard_driver_ready{Hostname="a"}', values: 0x40}
      - {series: 'gpuyard_driver_ready{Hostname="b"}', values: 0x20 1x20}
      - {series: 'gpuyard_pod_names_known{Hostname="a"}', values: 1x40}
      - {series: 'gpuyard_pod_names_known{Hostname="b"}', values: 0x40}
    alert_rule_test:
      - {alertname: GpuDriverNotReady, eval_time: 20m}
      - alertname: GpuDriverNotReady
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, Hostname: a}
            exp_annotations:
              summary: a has GPUs and no working driver.
              description: "`gpuyard status` gives the cause and the next step."
      - alertname: GpuPodNamesUnknown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: info, Hostname: b}
            exp_annotations:
              summary: The GPU metrics of b name no pods.
              description: Kubelet's pod-resources socket does not answer. The agent's log says why.

  - name: a full GPU names its largest user, if it is shared
    input_series:
      - {series: 'DCGM_FI_DEV_FB_USED{UUID="shared"}', values: 10000x9 15000x10}
      - {series: 'DCGM_FI_DEV_FB_FREE{UUID="shared"}', values: 5100x9 100x10}
      - {series: 'gpuyard_pod_devices{UUID="shared",holder="team/large"}', values: 1x20}
      - {series: 'gpuyard_pod_devices{UUID="shared",holder="team/small"}', values: 1x20}
      - {series: 'gpuyard_pod_memory_bytes{UUID="shared",holder="team/large"}', values: 9663676416x20}
      - {series: 'gpuyard_pod_memory_bytes{UUID="shared",holder="team/small"}', values: 6000000000x20}
      - {series: 'DCGM_FI_DEV_FB_USED{UUID="whole"}', values: 15000x20}
      - {series: 'DCGM_FI_DEV_FB_FREE{UUID="whole"}', values: 100x20}
      - {series: 'gpuyard_pod_devices{UUID="whole",holder="team/alone"}', values: 1x20}
      - {series: 'gpuyard_pod_memory_bytes{UUID="whole",holder="team/alone"}', values: 15000000000x20}
    alert_rule_test:
      - {alertname: SharedGpuMemoryNearlyFull, eval_time: 9m}
      - alertname: SharedGpuMemoryNearlyFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, UUID: shared, holder: team/large}
            exp_annotations:
              summary: team/large has 9GiB of a shared GPU that is nearly full.
              description: Time-slicing does not limit memory. Limit it in the program, or use MIG slices.

  - name: a holder that is idle for hours
    input_series:
      - series: gpuyard_pod_idle_since_timestamp_seconds{Hostname="a",holder="team/notebook"}
        values: 60x130
    alert_rule_test:
      - {alertname: GpuHeldButIdle, eval_time: 2h}
      - alertname: GpuHeldButIdle
        eval_time: 125m
        exp_alerts:
          - exp_labels: {severity: info, Hostname: a, holder: team/notebook}
            exp_annotations:
              summary: team/notebook holds a GPU of a and does not use it.
              description: It has been idle for over two hours. Deleting the pod frees the GPU.

  - name: a layout that waits and then fails, and a card with no slices and no layout
    input_series:
      - {series: 'gpuyard_layout_info{Hostname="a",layout="x",state="pending"}', values: 1x19 stale}
      - {series: 'gpuyard_layout_info{Hostname="a",layout="x",state="failed"}', values: _x20 1x20}
      - {series: 'gpuyard_layout_info{Hostname="b",layout="all-enabled",state="success"}', values: 1x40}
      - {series: 'gpuyard_mig_slices{Hostname="b",pci_bus_id="1"}', values: 0x40}
      - {series: 'gpuyard_mig_slices{Hostname="c",pci_bus_id="1"}', values: 0x40}
      - {series: 'gpuyard_mig_slices{Hostname="c",pci_bus_id="2"}', values: 7x40}
    alert_rule_test:
      - {alertname: MigLayoutNotApplied, eval_time: 29m}
      - alertname: MigLayoutNotApplied
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, Hostname: a, layout: x}
            exp_annotations:
              summary: a has not reached the MIG layout x.
              description: "`gpuyard status` gives the cause and the next step."
      - alertname: MigWithoutSlices
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, Hostname: c, pci_bus_id: "1"}
            exp_annotations:
              summary: GPU 1 of c has MIG on and offers nothing.
              description: Slices do not outlast a reboot. Name a layout, and they are cut at each boot.

  - name: a job that sends no token, beside one that does
    input_series:
      - {series: 'gpuyard_scrape_authorized{job="old",Hostname="a"}', values: 0x20}
      - {series: 'gpuyard_scrape_authorized{job="old",Hostname="b"}', values: 0x20}
      - {series: 'gpuyard_scrape_authorized{job="new",Hostname="a"}', values: 1x20}
    alert_rule_test:
      - {alertname: GpuMetricsScrapedWithoutToken, eval_time: 14m}
      - alertname: GpuMetricsScrapedWithoutToken
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: info, job: old}
            exp_annotations:
              summary: The job old gets GPU metrics with no pod names.
              description: Have it send the token of the Secret gpuyard-metrics in gpuyard-system.
