"""What tenants hold of the queue and of the room for media, in all fronts together."""

import mmap
import os
import zlib
from enum import IntEnum
from pathlib import Path

import numpy as np

_BUCKETS = 4096  # Tenants that fall into the same one have one share between them.
_ROW = 1 + _BUCKETS  # The total comes first.


class Resource(IntEnum):
    ONLINE_SEQUENCES = 0
    OFFLINE_SEQUENCES = 1
    MEDIA_BYTES = 2


class Occupancy:
    """A table of [kinds, fronts, row] in shared memory. Each front writes only its own rows."""

    def __init__(self, path: Path, frontend: int, frontends: int) -> None:
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            file.truncate(8 * len(Resource) * frontends * _ROW)
            memory = mmap.mmap(file.fileno(), 0)
        self._table = np.frombuffer(memory, np.int64).reshape(len(Resource), frontends, _ROW)
        self._own = self._table[:, frontend]
        self._own[:] = 0  # What the front before this one held has ended with it.

    def add(self, kind: Resource, tenant: str, amount: int) -> None:
        self._own[kind, 0] += amount
        self._own[kind, _column(tenant)] += amount

    def total(self, kind: Resource) -> int:
        return int(self._table[kind, :, 0].sum())

    def admits(self, kind: Resource, tenant: str, amount: int, room: int) -> bool:
        """One tenant's flood must not shut the others out: each may still fill an equal share."""
        if self.total(kind) + amount <= room:
            return True
        held = self._table[kind].sum(axis=0)
        held[_column(tenant)] += amount
        return bool(held[_column(tenant)] <= room // np.count_nonzero(held[1:]))


def _column(tenant: str) -> int:
    return 1 + zlib.crc32(tenant.encode()) % _BUCKETS
