"""An engine's replies as its KV goes to host memory and to disk."""

import pytest

from appliance.config.kv_sharing import OffloadConfig
from appliance.protocol.commands import FlushCache
from tests.support.engine import ask, generate, random_prompt
from tests.support.server import wait_for

PROMPT = random_prompt(100, 0)
OTHER = random_prompt(120, 1)
SMALL = {"max_total_tokens": 144, "step_tokens": 40, "depth": 2}
AUTOMATIC = OffloadConfig(ratio=4, is_automatic=True)


def on_disk(folder, max_bytes=10**9, policy="wait_complete"):
    """A tiny model may compute faster than any disk reads, so by default a request waits."""
    config = OffloadConfig(
        ratio=4, folder=str(folder), disk_bytes=max_bytes, prefetch_policy=policy
    )
    return {"offload": config}


def page_files(folder):
    """The disk tier's files, the most recently used first."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return sorted(paths, key=lambda path: -path.stat().st_mtime_ns)


def reply_to(engine, prompt=PROMPT, **fields):
    """Generates a reply, and waits until its pages are on the disk."""
    (reply,) = generate(engine, [ask(prompt, 8) | fields])
    engine.loop.drain()
    if disk := engine.offloader.disk:
        disk.flush(FlushCache(tenant="nobody")).result()  # It queues behind all writes.
    table = engine.offloader.store.table
    num_host_pages = engine.info.host_tokens // 16
    wait_for(lambda: table.num_available == num_host_pages)  # No pin is left.
    return reply


def assert_same(reply, first, num_cached_tokens):
    assert reply.last.cached_tokens == num_cached_tokens
    assert reply.tokens == first.tokens
    assert reply.routed_experts == first.routed_experts
    assert reply.logprobs == pytest.approx(first.logprobs, abs=1e-4)
