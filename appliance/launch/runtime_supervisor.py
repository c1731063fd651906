"""The supervisor that `appliance.Runtime` starts, which stops when its program's socket closes.

The program sends one line of JSON with the flags. The answer is one with the URLs, or an error.
"""

import json
import logging
import os
import shutil
import signal
import socket
import sys
import threading

from appliance.config.errors import StartError
from appliance.config.sources import read_settings
from appliance.launch import supervisor
from appliance.telemetry.logs import configure_logs

log = logging.getLogger(__name__)


def main(program: socket.socket, temporary_folder: str) -> None:
    """Serves until `program` closes. The folder is removed here, as the program may be dead."""
    incoming = program.makefile("rb")

    def answer(**fields: str) -> None:
        program.sendall(json.dumps(fields).encode() + b"\n")

    def stop_when_closed() -> None:
        try:
            incoming.read()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        settings, notes = read_settings(json.loads(incoming.readline()), environ={})
        configure_logs("serve", settings.telemetry())
        for note in notes:
            log.warning("%s", note)
        threading.Thread(target=stop_when_closed, daemon=True).start()
        supervisor.serve(settings, lambda url, admin_url: answer(url=url, admin_url=admin_url))
    except StartError as error:
        answer(error=str(error))
    finally:
        shutil.rmtree(temporary_folder, ignore_errors=True)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
    os._exit(0)  # A normal exit would wait for the socket's lock, which the thread holds.
