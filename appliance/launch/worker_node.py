"""A machine that only runs some ranks of another's engine. It answers probes, and nothing else."""

import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from appliance.launch.host import Port
from appliance.launch.process_manager import ProcessManager

_READY = "/health", "/health_generate", "/ready", "/ping"


def answer_probes(port: Port, processes: ProcessManager) -> None:
    class Probe(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            status = HTTPStatus.OK if self.path in (*_READY, "/liveness") else HTTPStatus.NOT_FOUND
            if self.path in _READY and processes.supervisor_status.state != "ready":
                status = HTTPStatus.SERVICE_UNAVAILABLE
            self.send_response_only(status)
            self.send_header("Content-Length", "0")
            self.end_headers()

    server = ThreadingHTTPServer(("", 0), Probe, bind_and_activate=False)
    server.socket.close()
    server.socket = port.socket
    port.listen()
    threading.Thread(target=server.serve_forever, daemon=True).start()
