"""Reads a page of metrics with Prometheus' own Python parser."""

import base64
import http.client
from concurrent.futures import ThreadPoolExecutor

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from gpuyard.api.names import AGENT_PORT, METRICS_SECRET, NAMESPACE
from gpuyard.kube import kinds
from gpuyard.sandbox.cluster import linux


class Scrape:
    def __init__(self, text):
        # Without its types, so that the parser leaves the names of counters as they are.
        bare = "\n".join(line for line in text.splitlines() if not line.startswith("#"))
        self.text = text
        self.samples = [s for each in text_string_to_metric_families(bare) for s in each.samples]
        series = {(each.name, frozenset(each.labels.items())) for each in self.samples}
        assert len(series) == len(self.samples), "a series is there twice"

    @property
    def names(self):
        return {each.name for each in self.samples}

    def find(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def values(self, name, **labels):
        return [each.value for each in self.find(name, **labels)]

    def by(self, label, name, **labels):
        return {each.labels.get(label): each.value for each in self.find(name, **labels)}


def proxy_path(pod, port):
    """Where the API server passes on a pod's metrics."""
    meta = pod["metadata"]
    return f"/api/v1/namespaces/{meta['namespace']}/pods/{meta['name']}:{port}/proxy/metrics"


def metrics_token(cluster):
    secret = cluster.get(kinds.SECRET, METRICS_SECRET, NAMESPACE)
    return base64.b64decode(secret["data"]["token"]).decode()


def in_network_of(pid, make):
    """Makes a socket or a process in the network of a sandbox's process, where it then stays."""

    def from_inside():
        with linux.namespace(pid, "net") as network:
            linux.setns(network, linux.NEWNET)
        return make()

    # Only this thread changes its namespace.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(from_inside).result()


def connect(pid, address, port):
    """An HTTP connection as that process would make it."""
    connection = http.client.HTTPConnection(address, port, timeout=30)
    in_network_of(pid, connection.connect)
    return connection


def scrape_agent(cluster, node):
    """Anonymously, since the API server's proxy carries no token."""
    path = proxy_path(cluster.agent(node), AGENT_PORT)
    return Scrape(cluster.sandbox.kubectl("get", "--raw", path).stdout)


def scrape_this_process():
    """The page that a controller would serve, for tests that run the controller in memory."""
    return Scrape(generate_latest().decode())
