"""The health routes of a worker node, which runs ranks of node 0's engine and serves no API."""

import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from appliance.launch.host import Port
from appliance.launch.process_manager import ProcessManager

_READINESS_ROUTES = ("/health", "/health_generate", "/ready", "/ping")


def answer_probes(port: Port, processes: ProcessManager) -> None:
    """Answers liveness and readiness probes on `port`, in a background thread."""

    def status_of(path: str) -> HTTPStatus:
        if path == "/liveness":
            return HTTPStatus.OK
        if path not in _READINESS_ROUTES:
            return HTTPStatus.NOT_FOUND
        is_ready = processes.supervisor_status.state == "ready"
        return HTTPStatus.OK if is_ready else HTTPStatus.SERVICE_UNAVAILABLE

    class ProbeHandler(BaseHTTPRequestHandler):
        """Answers with a status and no body."""

        timeout = 5

        def do_GET(self) -> None:
            self.send_response_only(status_of(self.path))
            self.send_header("Content-Length", "0")
            self.end_headers()

    server = ThreadingHTTPServer(("", 0), ProbeHandler, bind_and_activate=False)
    server.socket.close()
    server.socket = port.socket  # Which is bound already.
    port.listen()
    threading.Thread(target=server.serve_forever, daemon=True).start()
