"""A trainer's group, with a deadline on all that it does."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from appliance.config.errors import first_line
from appliance.protocol.commands import RefusedError
from appliance.protocol.weights import Broadcast, GroupState, JoinGroup
from appliance.weight_sync.member import Member
from appliance.weight_sync.member_process import Outpost
from appliance.weight_sync.wire import BUCKET, byte_count, dtype_named, unpack

log = logging.getLogger(__name__)
_PING_SECONDS = 0.25
_START_SECONDS = 60
_Task = tuple[Callable[[Member | Outpost], Any], Future[Any]]


class Group:
    """Its own thread does the waiting, and is left behind if a deadline passes."""

    def __init__(
        self, order: JoinGroup, device: torch.device, on_failure: Callable[["Group"], None]
    ) -> None:
        self.name = order.name
        self.state = GroupState("joining")
        self._order = order
        self._device = device
        self._on_failure = on_failure
        self._member: Member | Outpost | None = None
        self._tasks: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._one_call = threading.Lock()

    def join(self) -> None:
        threading.Thread(target=self._work, daemon=True).start()
        self._run(lambda member: None, "starting", _START_SECONDS)
        self._run(lambda member: member.join(), "joining", self._order.timeout_seconds)
        self.state = GroupState("ready")

    def receive(self, call: Broadcast, max_bytes: int, put: Callable[[str, Tensor], None]) -> None:
        """Takes part in every broadcast, whatever `put` refuses, so that no trainer hangs."""
        with self._one_call:
            if self.state.status != "ready":
                raise RefusedError(f"the group {self.name!r} is {self.state.status}")
            try:
                dtypes, sizes = _measure(call, max_bytes)
            except RefusedError as error:  # What it sends now would be taken for its next call.
                raise self.fail(f"its broadcasts cannot be received, as {error}") from None
            if call.format == BUCKET and sizes:
                parts = iter(self._receive(sum(sizes)).split_with_sizes(sizes))
            else:
                parts = map(self._receive, sizes)
            fault: Exception | None = None
            for name, dtype, shape, part in zip(
                call.names, dtypes, call.shapes, parts, strict=True
            ):
                try:
                    if not fault:
                        put(name, unpack(part, dtype, shape))
                except (RefusedError, RuntimeError) as error:
                    fault = error
            if fault:
                raise fault

    def close(self) -> None:
        self._closed.set()
        if self._member:  # NCCL's abort may block.
            threading.Thread(target=self._member.close, daemon=True).start()

    def _receive(self, size: int) -> Tensor:
        seconds = self._order.timeout_seconds
        data: Tensor = self._run(partial(_receive, size), "receiving", seconds)
        return data

    def _run(self, task: Callable[[Member | Outpost], Any], doing: str, seconds: float) -> Any:
        result: Future[Any] = Future()
        self._tasks.put((task, result))
        for _ in range(max(round(seconds / _PING_SECONDS), 1)):
            try:
                return result.result(_PING_SECONDS)
            except TimeoutError:
                if self._closed.is_set():
                    raise RefusedError(f"the group {self.name!r} ended while {doing}") from None
            except (RuntimeError, OSError) as error:
                is_late = any(word in str(error).lower() for word in ("timed out", "timeout"))
                raise self.fail(f"while {doing}, {first_line(error)[:200]}", is_late) from None
        raise self.fail(f"{doing} took more than {seconds:g} s", is_late=True)

    def fail(self, reason: str, is_late: bool = False) -> RefusedError:
        error = RefusedError(
            f"the group {self.name!r} failed: {reason}", "late" if is_late else "bad"
        )
        if not self._closed.is_set():
            was_ready, self.state = self.state.status == "ready", GroupState("failed", reason)
            self.close()
            log.error("%s", error)
            if was_ready:
                threading.Thread(target=self._on_failure, args=[self], daemon=True).start()
        return error

    def _work(self) -> None:
        is_nccl = self._order.backend == "nccl"
        member = self._member = (
            Member(self._order, self._device) if is_nccl else Outpost(self._order)
        )
        if is_nccl:
            torch.cuda.set_device(self._device)
        with torch.cuda.stream(torch.cuda.Stream()) if is_nccl else nullcontext():
            while not self._closed.is_set():
                self._work_once(member)
        member.close()

    def _work_once(self, member: Member | Outpost) -> None:
        result = None
        try:
            try:
                task, result = self._tasks.get(timeout=_PING_SECONDS)
            except queue.Empty:
                if self.state.status == "ready":
                    member.ping()
            else:
                result.set_result(task(member))
        except (RuntimeError, OSError) as error:
            if result:
                result.set_exception(error)
            else:
                self.fail("its trainer has gone")


def _receive(size: int, member: Member | Outpost) -> Tensor:
    data = member.receive(size)
    if data.is_cuda:  # Another thread reads it, on another stream.
        torch.cuda.current_stream().synchronize()
    return data


def _measure(call: Broadcast, max_bytes: int) -> tuple[list[torch.dtype], list[int]]:
    if call.format not in (None, BUCKET):
        raise RefusedError(f"load_format must be null or {BUCKET!r}")
    if not len(call.names) == len(call.dtypes) == len(call.shapes):
        raise RefusedError("names, dtypes and shapes differ in length")
    dtypes = [*map(dtype_named, call.dtypes)]
    sizes = [*map(byte_count, dtypes, call.shapes)]
    if sum(sizes) > max_bytes:
        raise RefusedError("they are far larger than the model")
    return dtypes, sizes
