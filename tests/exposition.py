"""Reads a page of metrics with Prometheus' own Python parser."""

from prometheus_client.parser import text_string_to_metric_families

from gpuyard.api.names import AGENT_PORT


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


def scrape_agent(cluster, node):
    path = proxy_path(cluster.agent(node), AGENT_PORT)
    return Scrape(cluster.sandbox.kubectl("get", "--raw", path).stdout)
