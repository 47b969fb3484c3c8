"""Pods that kubelet refuses when the agent is killed under a queue. Needs root."""

import argparse

from benchmarks.agent import cluster_of
from benchmarks.report import Figure, show
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.kills import QUEUED, fresh_agent, refused_after_kill


def measure(tries=10):
    with cluster_of(NodeSpec("gpu", "l4:2")) as cluster:
        for what, target in (("process", 1), ("container", None)):
            counts = []
            for _ in range(tries):
                with fresh_agent(cluster, "gpu"):
                    whole = what == "container"
                    counts.append(refused_after_kill(cluster, "gpu", whole_container=whole))
            detail = f"of {QUEUED}, at worst; each try: {' '.join(map(str, counts))}"
            yield Figure(
                f"Refused after the agent's {what} is killed", max(counts), "pods", target, detail
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=10)
    show(measure(**vars(parser.parse_args())))
