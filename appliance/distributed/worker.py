"""A rank other than the first. It runs its layers as it is told, and decides nothing."""

import logging
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from queue import SimpleQueue
from typing import NoReturn, assert_never

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from appliance.config.errors import first_line
from appliance.distributed.communicator import Communicator
from appliance.distributed.worker_links import Link
from appliance.engine.profiler import WorkerProfiler
from appliance.kernels.download import Fence, from_bytes, to_bytes
from appliance.models.sharded_weights import ShardedWeights
from appliance.protocol import workers
from appliance.protocol.commands import Ack, RefusedError, SetLogLevel, StartProfile, StopProfile
from appliance.protocol.plan import FULL_ATTENTION
from appliance.protocol.weights import JoinGroup, LeaveGroup, ReleaseMemory, ResumeMemory
from appliance.protocol.workers import Aside, InTurn, Order
from appliance.runner.device_state import DeviceState
from appliance.runner.graph_sizes import GraphSizes
from appliance.runner.lora.adapter_store import AdapterShard
from appliance.runner.sleep import ReleasableMemory
from appliance.runner.stage import Stage
from appliance.telemetry.logs import set_log_level
from appliance.weight_sync.global_weights import own_value
from appliance.weight_sync.groups import Group
from appliance.weight_sync.staging import Staging, combine

log = logging.getLogger(__name__)
_THREADS = 512  # Each of a trainer's calls may hold one for long.


class Driver:
    """The link to rank 0. It listens from the meeting on, and so notices a death during a start."""

    def __init__(self, end: socket.socket, on_loss: Callable[[], None]) -> None:
        self.orders: SimpleQueue[Order] = SimpleQueue()
        self.link = Link(end, self.orders.put, on_loss)


class Worker:
    def __init__(
        self,
        driver: Driver,
        weights: ShardedWeights,
        state: DeviceState,
        stage: Stage,
        communicator: Communicator,
    ) -> None:
        on_gpu = communicator.device.type == "cuda"
        self._driver = driver
        self._weights = weights
        self._state = state
        self._stage = stage
        self._communicator = communicator
        self._stream = torch.cuda.Stream() if on_gpu else None
        self._profiler = WorkerProfiler(on_gpu=on_gpu)
        self._memory = ReleasableMemory(weights.tensors.values(), state.scratch)
        self._groups: dict[str, Group] = {}
        self._stagings: dict[int, Staging] = {}

    def run(self) -> NoReturn:
        threads = ThreadPoolExecutor(_THREADS)
        while True:
            order = self._driver.orders.get()
            if isinstance(task := order.task, Aside):
                threads.submit(self._work_aside, order.id, task)
            else:  # A fault ends the process, and with it the engine.
                self._acknowledge(order.id, self._in_turn(task))

    def _acknowledge(
        self, number: int | None, value: object, error: RefusedError | None = None
    ) -> None:
        if number is not None:
            refusal = (
                (f"rank {self._communicator.parallel.rank}: {error}", error.kind) if error else None
            )
            self._driver.link.send(msgspec.msgpack.encode(Ack(number, value, refusal)))

    def _in_turn(self, task: InTurn) -> object:
        state, stage, table = self._state, self._stage, self._weights.tensors
        match task:
            case workers.Step():
                padding = stage.graphs.sizes.padding(plan := task.plan())
                with self._profiler.step(plan):
                    state.apply(plan, padding)
                    stage.run(plan, padding)
                self._profiler.tick(is_idle=False)
            case workers.LoadAdapter(slot, offset, values, places):
                part = AdapterShard(
                    from_bytes(values, state.adapters.arena.dtype), torch.tensor(places)
                )
                state.adapters.load(slot, offset, part)
            case workers.CaptureGraphs(rows, tokens):
                stage.graphs.capture_all(GraphSizes(decode=rows, prefill=tokens))
            case workers.ResetGraphs(recaptures):
                Fence(self._communicator.device).wait()
                if recaptures:
                    stage.recapture_graphs()
                else:
                    stage.graphs.free()
            case workers.MoveExperts(layer, experts):
                self._weights.move_experts(layer, experts, self._communicator)
                Fence(self._communicator.device).wait()
            case workers.SavePages(moves):
                assert state.host_pages
                state.host_pages.save(moves)
            case workers.Describe():
                return workers.Description(
                    self._weights.checksums, state.host_pages.page_bytes if state.host_pages else 0
                )
            case workers.OpenStaging(number, pages):
                staging = self._stagings[number] = Staging(
                    self._weights, state.kv.pools[FULL_ATTENTION]
                )
                staging.borrow(
                    [] if self._communicator.parallel.attn_dp_rank else pages
                )  # They are the first lane's.
                if state.host_pages:
                    state.host_pages.wait()
                Fence(self._communicator.device).wait()
            case workers.CommitStagings(numbers):
                for name, staged in combine(
                    [*filter(None, map(self._stagings.get, numbers))]
                ).items():
                    staged.write(table[name])
                Fence(self._communicator.device).wait()
            case workers.DropStagings(numbers):
                for number in numbers:
                    self._stagings.pop(number, None)
            case StartProfile():
                self._profiler.start(task)
            case StopProfile():
                return self._profiler.take_traces()
            case SetLogLevel(level):
                set_log_level(level)
            case _:
                assert_never(task)
        return None

    def _work_aside(self, number: int | None, task: Aside) -> None:
        try:
            if self._stream:  # Beside the steps, and not among them.
                torch.cuda.set_device(self._communicator.device)
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                self._acknowledge(number, self._aside(task))
        except RefusedError as error:
            self._acknowledge(number, None, error)
        except Exception as error:  # Out of memory, most likely. Serving goes on.
            log.exception("%s failed", type(task).__name__)
            self._acknowledge(number, None, RefusedError(first_line(error)[:300]))

    def _aside(self, task: Aside) -> object:
        table, host = self._weights.tensors, self._state.host_pages
        match task:
            case JoinGroup(name):
                self._aside(LeaveGroup(name))
                own = replace(task, rank_offset=task.rank_offset + self._communicator.parallel.rank)
                group = self._groups[name] = Group(
                    own, self._communicator.device, lambda group: None
                )
                group.join()
            case LeaveGroup(name):
                if left := self._groups.pop(name, None):
                    left.close()
            case ReleaseMemory(tags):
                return sum(self._memory.release(tag) for tag in tags)
            case ResumeMemory(tags):
                for tag in tags:
                    self._memory.resume(tag)
            case workers.PutPart(number, name, data):
                if name in table:
                    part = from_bytes(data, table[name].dtype).view(table[name].shape)
                    table[name].copy_(part) if number is None else self._stagings[number].put_part(
                        name, part
                    )
            case workers.ReceiveParts(number, call):
                if call.group not in self._groups:
                    raise RefusedError(f"there is no group {call.group!r}")
                put = partial(self._put_own, self._stagings[number])
                self._groups[call.group].receive(call, task.most_bytes, put)
            case workers.ReadPart(name, number):
                staged = None if number is None else self._stagings[number].tensors.get(name)
                return to_bytes(own_value(table[name], staged)) if name in table else None
            case workers.ReadPage(slot):
                return host and host.view(slot)
            case workers.WritePage(slot, data):
                assert host
                host.view(slot)[:] = data
            case _:
                assert_never(task)
        return None

    def _put_own(self, staging: Staging, name: str, tensor: Tensor) -> None:
        for own, whole in self._weights.table_tensors(name, tensor):
            if (
                own in self._weights.tensors
                and whole.shape == self._weights.global_tensors[own].shape
            ):
                staging.put_part(
                    own, self._weights.shard_for(self._communicator.parallel, own, whole)
                )
