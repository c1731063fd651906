"""How much memory the host has for us, within a container's limit."""

from contextlib import suppress
from pathlib import Path

import psutil

# By version of cgroups: the limit's file, and the statistics of what the kernel cannot reclaim.
# Shared memory has the files in /dev/shm, and the buffers that CUDA pins.
_CGROUP_FILES = (
    ("memory.max", ("anon", "shmem")),
    ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def free_and_total_on_host() -> tuple[int, int]:
    host = psutil.virtual_memory()
    free, total = host.available, host.total
    for folder in cgroup_folders(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")):
        if memory := cgroup_memory(folder):
            limit, used = memory
            free, total = min(free, limit - used), min(total, limit)
    return free, total


def cgroup_folders(root: Path, membership: Path) -> list[Path]:
    """The folders of a process's cgroup and of all above it, any of which may have a limit.

    A container sees its own at the root. Under systemd or Slurm it lies deeper.
    """
    folders = [root, root / "memory"]
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller in ("", "memory"):
                group = Path(name.lstrip("/"))
                folders += [root / controller / each for each in (group, *group.parents)]
    return list(dict.fromkeys(folders))


def cgroup_memory(folder: Path) -> tuple[int, int] | None:
    """A cgroup's limit and use, which the host's figures do not show."""
    for limit_file, keys in _CGROUP_FILES:
        try:
            limit = int((folder / limit_file).read_text())
            lines = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            return limit, sum(int(lines.get(key, 0)) for key in keys)
        except (OSError, ValueError):  # No such version of cgroups, or no limit.
            continue
    return None
