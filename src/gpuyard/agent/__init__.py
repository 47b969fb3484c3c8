"""The node agent, which finds a node's GPUs, validates them and advertises them to kubelet.

`observe` gathers the node's state into an `Observed` value. `reconcile` is a pure function from
that value to a `Desired` one, made of the decisions in `plan` and the reports in `status`.
`manager` hands the result to `actuate` and to the `DeviceBackend`, which is `deviceplugin`.
"""
