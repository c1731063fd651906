"""Seeds for the requests that name none."""

import fcntl
import hashlib
import os
import random
from pathlib import Path


class Seeds:
    """A source of seeds, which are random unless --random-seed is set.

    With it, the server's nth prompt gets the same seed whichever frontend takes it.
    """

    def __init__(self, counter_file: Path, random_seed: int | None) -> None:
        self._counter_file = counter_file
        self._random_seed = random_seed
        self._random = random.Random()

    def draw(self) -> int:
        if self._random_seed is None:
            return self._random.getrandbits(64)
        # Opened each time, so that the lock holds between threads too.
        with open(os.open(self._counter_file, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            count = int.from_bytes(file.read(8))
            os.pwrite(file.fileno(), (count + 1).to_bytes(8), 0)
        return int.from_bytes(hashlib.sha256(f"{self._random_seed} {count}".encode()).digest()[:8])
