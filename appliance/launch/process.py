"""Spawns and stops one child process."""

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence

import msgspec

from appliance.launch.channel import ToSupervisor
from appliance.launch.python import python_command, python_environment
from appliance.protocol.channel import Channel


class Child:
    """A running child process, with the channel to it. `select` can wait on it."""

    def __init__(
        self, module: str, environment: Mapping[str, str], sockets: Sequence[socket.socket] = ()
    ) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                python_command("appliance.launch.child", module, str(theirs.fileno())),
                env=python_environment(environment),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *(one.fileno() for one in sockets)],
                start_new_session=True,
            )
        self.channel: Channel[ToSupervisor] = Channel(ours, msgspec.msgpack.Decoder(ToSupervisor))

    @property
    def pid(self) -> int:
        return self._process.pid

    def fileno(self) -> int:
        return self.channel.fileno()

    def kill(self) -> None:
        self._process.kill()

    def stop(self, grace: float = 0) -> int:
        """Waits up to `grace` seconds for an exit, and returns the exit status.

        The process group is then killed, which ends any compiler that the child started.
        """
        if self._process.returncode is not None:
            return self._process.returncode
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self.channel.close()
        return self._process.wait()
