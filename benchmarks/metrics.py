"""The agent's metrics: a scrape of 56 held slices, and memory over many scrapes. Needs root."""

import argparse
import time

from benchmarks.agent import agent_processes, cluster_of, pss_mib, remove_controller
from benchmarks.report import Figure, median, show
from gpuyard.api.names import AGENT_PORT
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import eventually, pod
from tests.exposition import connect, metrics_token, scrape_agent

SLICE = "nvidia.com/mig-1g.10gb"


def scrape_times(connection, token, count):
    times = []
    for _ in range(count):
        before = time.perf_counter()
        connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {token}"})
        reply = connection.getresponse()
        reply.read()
        times.append(1000 * (time.perf_counter() - before))
        assert reply.status == 200
    return times


def hold_56_slices(cluster):
    cluster.sandbox.kubectl("label", "node", "gpu", "nvidia.com/mig.config=all-1g.10gb")
    cluster.wait_allocatable("gpu", 56, SLICE)
    for _ in range(8):
        cluster.start(pod("gpu", gpus=7, resource=SLICE))

    def held():
        scrape = scrape_agent(cluster, "gpu")
        engines = scrape.find("DCGM_FI_PROF_GR_ENGINE_ACTIVE")
        measured = sum("GPU_I_ID" in each.labels for each in engines)
        return measured == len(scrape.find("gpuyard_pod_devices")) == 56

    eventually(held)


def measure(gpus="h100-80gb:8", scrapes=10_000):
    real = gpus == "host"
    with cluster_of(NodeSpec("gpu", gpus)) as cluster:
        if not real:
            hold_56_slices(cluster)
        remove_controller(cluster)
        pids = agent_processes(cluster)
        # From inside the agent's pod, so that no proxy is timed.
        connection, token = connect(pids[0], "127.0.0.1", AGENT_PORT), metrics_token(cluster)
        scrape_times(connection, token, 200)
        before = pss_mib(pids)
        times = scrape_times(connection, token, scrapes)
        after = pss_mib(pids)
        connection.close()
        yield median("Scrape of the real GPU" if real else "Scrape of 56 slices", times, "ms", 25)
        yield Figure("The same, p99", sorted(times)[len(times) * 99 // 100], "ms", 25)
        yield Figure("Agent memory while scraped, PSS", after, "MiB", 95 if real else 75)
        yield Figure("Its growth", after - before, "MiB", 1, f"over {scrapes} scrapes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", choices=["h100-80gb:8", "host"], default="h100-80gb:8")
    parser.add_argument("--scrapes", type=int, default=10_000)
    show(measure(**vars(parser.parse_args())))
