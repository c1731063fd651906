"""Reads a server's metrics as Prometheus would."""

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import bearer


def scrape(server, private=True):
    """The samples of the admin port; or without `private`, of the data port."""
    url = server.admin_url if private else server.url
    headers = bearer(server.admin_key) if private else {}
    text = httpx.get(f"{url}/metrics", headers=headers).text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def value(samples, name, **labels):
    """The sum of a metric's samples that have these labels."""
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
