"""What Prometheus would read."""

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import bearer


def scrape(server, private=True):
    url, headers = (server.admin_url, bearer(server.admin_key)) if private else (server.url, {})
    text = httpx.get(f"{url}/metrics", headers=headers).text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def value(samples, name, **labels):
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
