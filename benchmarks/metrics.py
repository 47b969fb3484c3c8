"""The agent's metrics: a scrape of 56 held slices, and memory over many scrapes. Needs root."""

import argparse
import http.client
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.agent import agent_processes, cluster_of, pss_mib, remove_controller
from benchmarks.report import Figure, median, show
from gpuyard.api.names import AGENT_PORT
from gpuyard.sandbox.cluster import NodeSpec, linux
from tests.cluster.helpers import eventually, pod
from tests.exposition import scrape_agent

SLICE = "nvidia.com/mig-1g.10gb"


def connect(pid):
    """To the agent's port from inside its pod's network, so that no proxy is timed."""

    def from_inside():
        with linux.namespace(pid, "net") as network:
            linux.setns(network, linux.NEWNET)
        connection = http.client.HTTPConnection("127.0.0.1", AGENT_PORT)
        connection.connect()
        return connection

    # Only this thread changes its namespace, and the socket stays where it was made.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(from_inside).result()


def scrape_times(connection, count):
    times = []
    for _ in range(count):
        before = time.perf_counter()
        connection.request("GET", "/metrics")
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
        engines = scrape_agent(cluster, "gpu").find("DCGM_FI_PROF_GR_ENGINE_ACTIVE")
        return sum(bool(each.labels["pod"]) for each in engines) == 56

    eventually(held)


def measure(gpus="h100-80gb:8", scrapes=10_000):
    real = gpus == "host"
    with cluster_of(NodeSpec("gpu", gpus)) as cluster:
        if not real:
            hold_56_slices(cluster)
        remove_controller(cluster)
        pids = agent_processes(cluster)
        connection = connect(pids[0])
        scrape_times(connection, 200)
        before = pss_mib(pids)
        times = scrape_times(connection, scrapes)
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
