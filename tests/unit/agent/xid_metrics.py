"""Reads the metrics of the agent of an in-memory node."""

from tests.exposition import Scrape


def scrape(node):
    return Scrape(node.agent.metrics.render(True).decode())


def xid_counts(node):
    """Returns the count of each Xid, by the GPU's index and the code."""
    series = scrape(node).find("gpuyard_xid_errors_total")
    return {(int(each.labels["gpu"]), int(each.labels["xid"])): each.value for each in series}
