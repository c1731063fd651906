"""The supervisor of a `Runtime`: it stops when the socket to its program closes."""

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


def main(tether: socket.socket, scratch_folder: str) -> None:
    def answer(**fields: str) -> None:
        tether.sendall(json.dumps(fields).encode() + b"\n")

    def watch() -> None:
        try:
            orders.read()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    orders = tether.makefile("rb")
    try:
        settings, notes = read_settings(json.loads(orders.readline()), {})
        configure_logs("serve", settings.telemetry())
        for note in notes:
            log.warning("%s", note)
        threading.Thread(target=watch, daemon=True).start()
        supervisor.serve(settings, lambda url, admin_url: answer(url=url, admin_url=admin_url))
    except StartError as error:
        answer(error=str(error))
    finally:
        shutil.rmtree(scratch_folder, ignore_errors=True)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
    os._exit(0)  # The watching thread holds the socket's lock.
