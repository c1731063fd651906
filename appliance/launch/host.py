"""The resources that the server needs from its host: ports, open files and folders."""

import contextlib
import errno
import fcntl
import os
import resource
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from appliance.config.errors import StartError

_OPEN_FILES = 1 << 20
_MIN_SHARED_BYTES = 32 << 20


def raise_open_file_limit() -> None:
    """Raises the limit on open files, since each stream is a socket and 1,024 is usual."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


class Port:
    """A TCP port that the supervisor owns.

    The socket is bound at once, so that a port in use fails early. It refuses connections until
    `listen` is called.
    """

    def __init__(self, host: str, port: int, flag: str, is_shared: bool = False) -> None:
        """With `is_shared`, the port is only reserved, for children that bind it themselves."""
        self._host = host
        self._port = port
        self._flag = flag  # For error messages.
        with self._explain_errors():
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self.socket = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(address)
            # After the bind, so that another appliance's port counts as in use.
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, is_shared)

    @property
    def number(self) -> int:
        return int(self.socket.getsockname()[1])

    @property
    def address(self) -> str:
        """The bound HOST:PORT."""
        host, port = self.socket.getsockname()[:2]
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    @property
    def url(self) -> str:
        """The URL at which this machine reaches the port."""
        host, port = self.socket.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def listen(self) -> None:
        with self._explain_errors():
            self.socket.listen(socket.SOMAXCONN)

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise StartError(
                    f"port {self._port} on {self._host} is in use: "
                    f"stop what holds it, or choose another with {self._flag}"
                ) from None
            raise StartError(
                f"cannot listen on {self._host}:{self._port} ({error.strerror}): "
                f"check the host and {self._flag}"
            ) from None


def make_data_folder(folder: Path, flag: str = "--data-dir") -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartError(f"cannot make {folder} ({error.strerror}): set {flag}") from None
    if not os.access(folder, os.W_OK):
        raise StartError(f"cannot write to {folder}: fix its permissions, or set {flag}")


@contextlib.contextmanager
def runtime_folder() -> Iterator[str]:
    """A private, temporary folder for what the processes share: sockets, key hashes and counters.

    A lock file marks it as in use, so that a later start can remove that of a killed server.
    """
    root = shared_memory_root()
    check_shared_memory(root)
    for folder_path in root.glob("appliance-links-*"):
        with contextlib.suppress(OSError), open(folder_path / "lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder_path)
    with (
        tempfile.TemporaryDirectory(prefix="appliance-links-", dir=root) as folder,
        open(Path(folder, "lock.draft"), "w") as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.rename(lock.name, Path(folder, "lock"))  # So no other start ever finds it unlocked.
        yield folder


def shared_memory_root() -> Path:
    return Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())


def check_shared_memory(root: Path) -> None:
    free = shutil.disk_usage(root).free
    if free < _MIN_SHARED_BYTES:
        raise StartError(
            f"too little shared memory: {root} has {free >> 20} MiB free and needs "
            f"{_MIN_SHARED_BYTES >> 20}; raise `shm_size` in Compose, or Docker's --shm-size"
        )
