"""What each tenant holds of the queues and of the memory for media, in all frontends together."""

import math
import mmap
import os
import zlib
from enum import IntEnum
from pathlib import Path

import numpy as np

_NUM_BUCKETS = 4096  # Tenants that hash to the same one have one share between them.
_NUM_COLUMNS = 1 + _NUM_BUCKETS  # The total comes first.


class Resource(IntEnum):
    """Something of which the frontends together may hold only so much."""

    ONLINE_SEQUENCES = 0
    OFFLINE_SEQUENCES = 1  # Of the rows of batches.
    MEDIA_BYTES = 2


class Occupancy:
    """A table of [resources, frontends, tenants] in shared memory.

    Each frontend writes only its own rows, so the table needs no lock.
    """

    def __init__(self, path: Path, frontend: int, num_frontends: int) -> None:
        shape = len(Resource), num_frontends, _NUM_COLUMNS
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            file.truncate(8 * math.prod(shape))
            memory = mmap.mmap(file.fileno(), 0)
        self._table = np.frombuffer(memory, np.int64).reshape(shape)
        self._own_rows = self._table[:, frontend]
        self._own_rows[:] = 0  # What the last process with this number held has ended with it.

    def add(self, resource: Resource, tenant: str, amount: int) -> None:
        self._own_rows[resource, 0] += amount
        self._own_rows[resource, _column(tenant)] += amount

    def total(self, resource: Resource) -> int:
        return int(self._table[resource, :, 0].sum())

    def admits(self, resource: Resource, tenant: str, amount: int, capacity: int) -> bool:
        """Whether a tenant may take so much more.

        Past the capacity, each tenant may still fill an equal share of it, so that one tenant's
        flood does not shut the others out.
        """
        if self.total(resource) + amount <= capacity:
            return True
        held = self._table[resource].sum(axis=0)
        held[_column(tenant)] += amount
        num_tenants = np.count_nonzero(held[1:])
        return bool(held[_column(tenant)] <= capacity // num_tenants)


def _column(tenant: str) -> int:
    return 1 + zlib.crc32(tenant.encode()) % _NUM_BUCKETS
