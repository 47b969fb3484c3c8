"""Takes nodes and pods out of service: the only code that taints, evicts, reboots or deletes.

A controller that needs a node calls `Disruptions.request` from its own reconcile until the answer
is `Drained`, does its work, and calls `Disruptions.release`. To add a reason, add it to
`api.disruption.Reason`, and to `TAINTS` there if it affects the whole node.
"""
