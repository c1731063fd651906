"""Seeds for the requests that name none."""

import fcntl
import hashlib
import os
import random
from pathlib import Path


class Seeds:
    """With --random-seed, the appliance's nth prompt gets the same one in whichever front."""

    def __init__(self, counter: Path, first: int | None) -> None:
        self._counter = counter
        self._first = first
        self._random = random.Random()

    def draw(self) -> int:
        if self._first is None:
            return self._random.getrandbits(64)
        # Opened each time, so that the lock holds between threads too.
        with open(os.open(self._counter, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            count = int.from_bytes(file.read(8))
            os.pwrite(file.fileno(), (count + 1).to_bytes(8), 0)
        return int.from_bytes(hashlib.sha256(f"{self._first} {count}".encode()).digest()[:8])
