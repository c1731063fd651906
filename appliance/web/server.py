"""The HTTP server of a port, and the listener of a private Unix socket."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from appliance.web.connections import slow_client_protocol

_KEEP_ALIVE_SECONDS = 120  # Longer than load balancers', so that they close first.


class Server(uvicorn.Server):
    """A uvicorn server that drops slow clients, and leaves signals to the supervisor."""

    def __init__(self, app: ASGIApp, client_seconds: float = 60) -> None:
        config = uvicorn.Config(
            app,
            http=slow_client_protocol(client_seconds),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=socket.SOMAXCONN,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def private_listener(path: Path) -> socket.socket:
    """A listening Unix socket, for our other processes. It replaces any file at `path`."""
    listener = socket.socket(socket.AF_UNIX)
    path.unlink(missing_ok=True)
    listener.bind(str(path))
    listener.listen()
    return listener
