"""A gloo member in a process of its own, since gloo aborts on a broadcast that is too long."""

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
from appliance.weight_sync.member import Member

_PING, _PR_SET_PDEATHSIG = 2**63, 1


class Outpost:
    """Has the methods of `Member`. Make it in a thread that lasts as long as it should."""

    def __init__(self, order: JoinGroup) -> None:
        self._socket, far = socket.socketpair()
        arguments = str(far.fileno()), msgspec.json.encode(order).decode()
        with far:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *arguments],
                pass_fds=[far.fileno()],
                stderr=subprocess.DEVNULL,  # Torch prints a native stack for each retry.
            )
        self._socket.recv(1)  # Its imports do not count against the trainer.

    def join(self) -> None:
        self._await_success()

    def receive(self, size: int) -> Tensor:
        self._socket.sendall(size.to_bytes(8))
        self._await_success()
        data = torch.empty(size, dtype=torch.uint8)
        view = data.numpy().data
        while len(view):
            if not (count := self._socket.recv_into(view, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the receiving process ended")
            view = view[count:]
        return data

    def ping(self) -> None:
        self._socket.sendall(_PING.to_bytes(8))
        self._await_success()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _await_success(self) -> None:
        if (first := self._socket.recv(1)) != b"\0":
            reason = (first + self._socket.recv(4096)).decode(errors="replace")
            raise ConnectionError(
                reason or "gloo gave up, as it does if more is sent than announced"
            )


def _serve(end: socket.socket, order: JoinGroup) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    torch.set_num_threads(1)
    member = Member(order, torch.device("cpu"))
    try:
        end.sendall(b"\0")
        member.join()
        end.sendall(b"\0")
        while request := end.recv(8, socket.MSG_WAITALL):
            if (size := int.from_bytes(request)) == _PING:
                member.ping()
                end.sendall(b"\0")
            else:
                data = member.receive(size)
                end.sendall(b"\0")
                end.sendall(data.numpy().data)
    except RuntimeError as error:
        end.sendall(first_line(error).encode())
    os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), msgspec.json.decode(sys.argv[2], type=JoinGroup))
