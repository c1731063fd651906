"""What /configure_logging has set. It lies in a file, for the frontends that start later."""

from pathlib import Path
from typing import Any

from msgspec.json import Decoder, encode

from appliance.frontend.generation.observer import RequestLogging
from appliance.telemetry.logs import set_log_level
from appliance.web.peers import Peers


class LogSettings:
    """The changes to the log's settings, as a file of JSON lines that all frontends apply."""

    def __init__(self, path: Path, requests: RequestLogging, peers: Peers) -> None:
        self._path = path
        self._requests = requests
        self._apply = peers.register(self.apply)
        path.touch()

    async def change(self, changes: dict[str, Any]) -> None:
        with self._path.open("ab") as file:  # Appending loses no change of another frontend's.
            file.write(encode(changes) + b"\n")
        await self._apply.broadcast()

    async def apply(self) -> None:
        complete_lines, _, _ = self._path.read_bytes().rpartition(b"\n")
        lines = Decoder().decode_lines(complete_lines)
        settings = {name: value for line in lines for name, value in line.items()}
        requests = self._requests
        requests.is_on = settings.get("log_requests", requests.is_on)
        requests.level = settings.get("log_requests_level", requests.level)
        if level := settings.get("log_level"):
            set_log_level(level)
