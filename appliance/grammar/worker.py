"""Compiles each grammar in a forked process, whose time and memory can be limited.

A fork server holds xgrammar and the vocabulary. For each grammar, the engine passes it one end of a
new socket pair. The forked child reads a structural tag there, and answers with the grammar.
"""

import os
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from appliance.config.engine import GrammarConfig
from appliance.grammar.compiler import compile_tag
from appliance.grammar.loading import load_xgrammar_without_torch, read_vocabulary
from appliance.protocol.plan import PrerequisiteError

_MEMORY_BYTES = 2 << 30
# The limit counts CPU time, so that a busy host refuses no more than an idle one. The deadline by
# the clock is so many times as long.
_CLOCK_FACTOR = 30
# The first byte of an answer. A child that passed a limit answers nothing.
_COMPILED = b"+"
_REFUSED = b"-"
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (?:Warning: |Check failed: .*? is false: )?")


class CompileWorker:
    """The engine's client of the fork server, which it starts on first use, and after a death."""

    def __init__(self, config: GrammarConfig) -> None:
        self._config = config
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def compile(self, tag: str) -> str:
        """The serialized grammar of a structural tag. Safe to call from several threads."""
        ours, theirs = socket.socketpair()
        answer = b""
        started = time.monotonic()
        with ours, ours.makefile("rb") as replies, suppress(ConnectionError):
            with theirs, self._lock:
                socket.send_fds(self._control_socket(), [b"\0"], [theirs.fileno()])
            ours.sendall(tag.encode())
            ours.shutdown(socket.SHUT_WR)
            answer = replies.read()
        if answer.startswith(_COMPILED):
            return answer[1:].decode()
        deadline = self._config.seconds * _CLOCK_FACTOR
        if not answer and time.monotonic() - started >= deadline:
            raise PrerequisiteError(f"the host was too busy to compile it within {deadline:g} s")
        reason = answer[1:].decode() or (
            f"it did not compile within {self._config.seconds:g} s of CPU time and "
            f"{_MEMORY_BYTES >> 30} GiB: simplify it"
        )
        raise PrerequisiteError(reason, is_refusal=True)

    def _control_socket(self) -> socket.socket:
        if self._process is None or self._process.poll() is not None:
            self._socket, child_end = socket.socketpair()
            arguments = (
                str(child_end.fileno()),
                self._config.vocabulary_file,
                str(self._config.seconds),
            )
            with child_end:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, *arguments],
                    pass_fds=[child_end.fileno()],
                    env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
                )
        return self._socket


def _serve(control: socket.socket, vocabulary_file: str, seconds: float) -> None:
    """Runs the fork server, until the engine ends and so closes the control socket."""
    xgrammar = load_xgrammar_without_torch()
    vocabulary = read_vocabulary(xgrammar, vocabulary_file)
    compiler = xgrammar.GrammarCompiler(vocabulary, max_threads=1, cache_enabled=False)
    max_address_space = psutil.Process().memory_info().vms + _MEMORY_BYTES
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, bufsize=1, maxfds=1)[1]:
        with socket.socket(fileno=descriptors[0]) as caller:
            if os.fork():
                continue
            try:
                signal.setitimer(signal.ITIMER_PROF, seconds)
                signal.setitimer(signal.ITIMER_REAL, seconds * _CLOCK_FACTOR)
                resource.setrlimit(resource.RLIMIT_AS, (max_address_space, max_address_space))
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                tag = caller.makefile("rb").read().decode()
                answer = _compile(xgrammar, compiler, tag)
                signal.setitimer(signal.ITIMER_PROF, 0)
                signal.setitimer(signal.ITIMER_REAL, 0)
                caller.sendall(answer)
            finally:
                os._exit(0)


def _compile(xgrammar: Any, compiler: Any, tag: str) -> bytes:
    """The answer for one tag. Any warning of xgrammar's counts as a refusal."""
    with tempfile.TemporaryFile() as warnings:
        os.dup2(warnings.fileno(), 2)  # Only stderr says what xgrammar leaves out.
        try:
            serialized = compile_tag(xgrammar, compiler, tag)
            warnings.seek(0)
            problem = warnings.read(2000).decode(errors="replace")
        except (RuntimeError, ValueError, TypeError) as error:
            problem = str(error) or type(error).__name__
    if "std::bad_alloc" in problem:  # The engine names the limits, as when this process is killed.
        return b""
    if problem:
        return _REFUSED + " ".join(_LOG_PREFIX.sub("", problem).split())[:300].encode()
    return _COMPILED + serialized.encode()


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2], float(sys.argv[3]))
    os._exit(0)
