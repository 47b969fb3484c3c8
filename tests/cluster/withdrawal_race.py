"""Provokes the race between the scheduler binding a pod and an agent withdrawing a GPU."""

import time

from tests.cluster.helpers import eventually, pod


def failures_at_the_instant_of_withdrawal(cluster, node, rounds):
    """Aims a pod at the last free GPU just as a policy excludes it, a little later each time."""
    failures, indices = [], list(range(len(cluster.report(node)["gpus"])))
    for delay in (0, 0.002, 0.005, 0.01, 0.02, 0.04, 0, 0.005) * rounds:
        cluster.set_policy(exclude=indices[:-1])
        cluster.wait_allocatable(node, 1)
        cluster.wait_reason(node, "Ready", "Offered")
        cluster.set_policy(exclude=indices)
        time.sleep(delay)
        name = cluster.create(pod(node, "true"))

        def outcome(name=name):
            found = cluster.pod(name)
            if "nodeName" not in found["spec"]:
                return cluster.events(name, "FailedScheduling") and "waits"
            return found["status"]["phase"] != "Pending" and found["status"].get("reason", "ran")

        if (result := eventually(outcome)) not in ("waits", "ran"):
            failures.append(result)
        cluster.clear()
        if failures:
            break
    return failures
