"""The entry point of every child process: `python -m appliance.launch.child MODULE FD`.

FD is its socket to the supervisor. MODULE has a function `run`, which takes a `Parent`.
"""

import asyncio
import ctypes
import gc
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from importlib import import_module
from queue import SimpleQueue

import msgspec

from appliance.config.errors import DiskFullError, StartError
from appliance.launch.channel import Drain, Failed, Hung, Progress, Ready, ToChild, ToSupervisor
from appliance.protocol.channel import Channel
from appliance.protocol.supervisor_status import SupervisorStatus

_PR_SET_PDEATHSIG = 1


class Parent:
    """A child's connection to the supervisor. The child exits as soon as the supervisor dies."""

    def __init__(self, descriptor: int) -> None:
        sock = socket.socket(fileno=descriptor)
        sock.set_inheritable(False)
        self._channel: Channel[ToChild] = Channel(sock, msgspec.msgpack.Decoder(ToChild))
        self._sending = threading.Lock()
        self.messages: SimpleQueue[ToChild] = SimpleQueue()  # The supervisor's messages.
        if sys.platform == "linux":  # This kills even a process whose threads cannot run.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        gc.set_threshold(20_000, 20, 100)  # Else collections take seconds of a large MoE's start.
        threading.Thread(target=self._listen, daemon=True).start()

    async def until_drain(self, on_status: Callable[[SupervisorStatus], None]) -> Drain:
        """Passes each status from the supervisor to `on_status`, until a `Drain` comes."""
        while True:
            while self.messages.empty():  # noqa: ASYNC110 (a waiting thread would block the exit)
                await asyncio.sleep(0.02)
            match self.messages.get():
                case SupervisorStatus() as supervisor_status:
                    on_status(supervisor_status)
                case Drain() as drain:
                    return drain

    def send(self, message: ToSupervisor) -> None:
        with self._sending:
            self._channel.send(message)

    def progress(self, phases: dict[str, float]) -> None:
        self.send(Progress(phases))

    def ready(self) -> None:
        """Reports that startup is over, and hides its objects from the garbage collector."""
        # What exists now is never freed, and a full collection over it would stall a step.
        gc.collect()
        gc.freeze()
        self.send(Ready())

    def report_hung(self, engine_address: str) -> None:
        self.send(Hung(engine_address))

    def fail(self, message: str, *, is_secondary: bool = False) -> None:
        """Reports why the child is about to exit. A secondary failure follows another process's."""
        self.send(Failed(message, is_secondary=is_secondary))

    def _listen(self) -> None:
        while message := self._channel.receive():
            self.messages.put(message)
        os._exit(1)


def main(module: str, descriptor: str) -> None:
    for ignored in (signal.SIGINT, signal.SIGTERM):  # The supervisor decides when we end.
        signal.signal(ignored, signal.SIG_IGN)
    parent = Parent(int(descriptor))
    try:
        import_module(module).run(parent)
    except StartError as error:
        parent.send(Failed(str(error), is_disk_full=isinstance(error, DiskFullError)))
        os._exit(1)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # No thread may keep a broken child alive.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
