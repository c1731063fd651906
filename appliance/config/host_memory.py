"""How much memory the host has for us, within a container's limit."""

from pathlib import Path

import psutil

_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def free_and_total_on_host() -> tuple[int, int]:
    host = psutil.virtual_memory()
    limit, used = cgroup_memory(Path("/sys/fs/cgroup")) or (host.total, 0)
    return min(host.available, limit - used), min(host.total, limit)


def cgroup_memory(root: Path) -> tuple[int, int] | None:
    """A container's limit and use, which the host's figures do not show."""
    for limit, statistics, key in _CGROUP_FILES:
        try:
            lines = dict(line.split() for line in (root / statistics).read_text().splitlines())
            return int((root / limit).read_text()), int(lines[key])
        except (OSError, ValueError, KeyError):  # No such version of cgroups, or no limit.
            continue
    return None
