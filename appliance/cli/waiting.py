"""Waiting for the server's work: polling a resource, and Ctrl-C meanwhile."""

import os
import signal
import time
from collections.abc import Iterator
from typing import Any, Self

from appliance.cli.http_client import HttpClient

_POLL_SECONDS = 0.25


def poll(client: HttpClient, path: str, first: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a resource as it was at first, and then as it is, without end."""
    yield first
    while True:
        time.sleep(_POLL_SECONDS)
        yield client.call("GET", path)


class Interrupt:
    """Notes the first Ctrl-C, so that a call under way gets its answer. A second one raises."""

    EXIT_STATUS = 128 + signal.SIGINT

    def __init__(self, notice: str) -> None:
        self.has_come = False
        self._notice = notice
        self._earlier_handler = signal.getsignal(signal.SIGINT)

    def __enter__(self) -> Self:
        signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGINT, self._earlier_handler)

    def _note(self, *_: object) -> None:
        self.has_come = True
        signal.signal(signal.SIGINT, self._earlier_handler)
        os.write(2, f"{self._notice}\n".encode())  # The signal may have come inside a `print`.
