"""A gloo group's member in a subprocess, since gloo aborts on a broadcast that is too long.

Each request to the subprocess is a number: the bytes to receive, or `_PING`. It answers with `_OK`
and any data, or with the text of an error, after which it ends.
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys

import msgspec
import torch
from torch import Tensor

from appliance.config.errors import first_line
from appliance.protocol.weights import JoinGroup
from appliance.weight_sync.member import GroupMember

_REQUEST_BYTES = 8
_PING = 2**63
_OK = b"\0"
_MAX_ERROR_BYTES = 4096
_PR_SET_PDEATHSIG = 1


class SubprocessMember:
    """A proxy with the methods of `GroupMember`.

    The kernel kills the subprocess when the thread that made this object ends.
    """

    def __init__(self, options: JoinGroup) -> None:
        self._socket, child_socket = socket.socketpair()
        arguments = str(child_socket.fileno()), msgspec.json.encode(options).decode()
        with child_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *arguments],
                pass_fds=[child_socket.fileno()],
                stderr=subprocess.DEVNULL,  # Torch prints a native stack for each retry.
            )
        self._socket.recv(len(_OK))  # Its imports must not count against the trainer's timeout.

    def join(self) -> None:
        self._expect_ok()  # The subprocess joins as soon as it has started.

    def receive(self, num_bytes: int) -> Tensor:
        self._socket.sendall(num_bytes.to_bytes(_REQUEST_BYTES))
        self._expect_ok()
        data = torch.empty(num_bytes, dtype=torch.uint8)
        unfilled = data.numpy().data
        while len(unfilled):
            num_received = self._socket.recv_into(unfilled, 0, socket.MSG_WAITALL)
            if not num_received:
                raise ConnectionError("the receiving process ended")
            unfilled = unfilled[num_received:]
        return data

    def ping(self) -> None:
        self._socket.sendall(_PING.to_bytes(_REQUEST_BYTES))
        self._expect_ok()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _expect_ok(self) -> None:
        answer = self._socket.recv(len(_OK))
        if answer == _OK:
            return
        reason = (answer + self._socket.recv(_MAX_ERROR_BYTES)).decode(errors="replace")
        raise ConnectionError(reason or "gloo gave up, as it does if more is sent than announced")


def _serve(parent: socket.socket, options: JoinGroup) -> None:
    """The subprocess's main function."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    torch.set_num_threads(1)
    member = GroupMember(options, torch.device("cpu"))
    try:
        parent.sendall(_OK)
        member.join()
        parent.sendall(_OK)
        while request := parent.recv(_REQUEST_BYTES, socket.MSG_WAITALL):
            number = int.from_bytes(request)
            if number == _PING:
                member.ping()
                parent.sendall(_OK)
            else:
                data = member.receive(number)
                parent.sendall(_OK)
                parent.sendall(data.numpy().data)
    except RuntimeError as error:
        parent.sendall(first_line(error).encode())
    os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), msgspec.json.decode(sys.argv[2], type=JoinGroup))
