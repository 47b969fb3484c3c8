"""NVML, NVIDIA's management library, called in a child process that can be killed if it hangs.

`client.Nvml` is the parent's side. Every other module runs in the child, and only those modules
import `pynvml`. The parent calls `nvml.call(ResultType, "module.function", address)`, and `worker`
runs that function of this package:

- `calls`: discovery of GPUs, their processes and their links
- `health`: the polled health signals. A new signal is read here; `model/health.py` lists the steps.
- `events`: the pushed health signals, such as Xids
- `samples`: the measurements for the metrics
- `mig`: reading and changing MIG partitions

A child starts for every scan and retry, so these modules import as little as possible.
"""
