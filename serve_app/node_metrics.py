"""Scrape Ray's Prometheus exporter for clients, which know neither its random port nor its token."""

import re
from urllib.request import ProxyHandler, Request, build_opener

import ray

from serve_app.ray_compat import get_ray_auth_headers

_METRIC_LINE = re.compile(r"(?m)^(?:# \w+ )?ray_(?:gevlm|serve)_.*\n")


def scrape_node_metrics() -> str:
    """Return the gevlm and Serve metrics of this node, in Prometheus's text format."""
    node_id = ray.get_runtime_context().get_node_id()
    (node,) = (node for node in ray.nodes() if node["NodeID"] == node_id)
    url = f"http://{node['NodeManagerAddress']}:{node['MetricsExportPort']}"
    with build_opener(ProxyHandler({})).open(Request(url, headers=get_ray_auth_headers()), timeout=30) as response:
        return "".join(_METRIC_LINE.findall(response.read().decode()))
