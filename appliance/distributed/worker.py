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
from appliance.engine.profiler import FollowerProfiler
from appliance.kernels.download import Fence, from_bytes, to_bytes
from appliance.models.sharded_weights import ShardedWeights
from appliance.protocol import workers
from appliance.protocol.commands import Ack, RefusedError, SetLogLevel, StartProfile, StopProfile
from appliance.protocol.weights import JoinGroup, LeaveGroup, Memory, ReleaseMemory, ResumeMemory
from appliance.protocol.workers import Aside, InTurn, Order
from appliance.runner.lora.adapter_store import AdapterPart
from appliance.runner.sleep import releasables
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
        self, driver: Driver, weights: ShardedWeights, stage: Stage, communicator: Communicator
    ) -> None:
        on_gpu = communicator.device.type == "cuda"
        self._driver = driver
        self._weights = weights
        self._stage = stage
        self._communicator = communicator
        self._stream = torch.cuda.Stream() if on_gpu else None
        self._profiler = FollowerProfiler(on_gpu)
        self._memories = releasables(weights.tensors.values(), stage.scratch)
        self._released: set[Memory] = set()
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
        stage, table = self._stage, self._weights.tensors
        match task:
            case workers.Step():
                padding = stage.passes.padding(plan := task.plan())
                with self._profiler.step(plan):
                    stage.apply(plan, padding)
                    stage.run(plan, padding, None, lambda: None)
                self._profiler.tick(idle=False)
            case workers.LoadAdapter(slot, offset, values, places):
                part = AdapterPart(
                    from_bytes(values, stage.adapters.arena.dtype), torch.tensor(places)
                )
                stage.adapters.load(slot, offset, part)
            case workers.CaptureGraphs(rows, tokens):
                stage.passes.capture(rows, tokens)
            case workers.ResetGraphs(records):
                Fence(self._communicator.device).wait()
                stage.restart_graphs() if records else stage.passes.forget()
            case workers.MoveExperts(layer, experts):
                self._weights.move_experts(layer, experts, self._communicator)
                Fence(self._communicator.device).wait()
            case workers.SavePages(moves):
                assert stage.host
                stage.host.save(moves)
            case workers.Describe():
                return workers.Description(
                    self._weights.checksums, stage.host.page_bytes if stage.host else 0
                )
            case workers.OpenStaging(number, pages):
                staging = self._stagings[number] = Staging(self._weights, stage.kv)
                staging.borrow(
                    [] if stage.parallel.attn_dp_rank else pages
                )  # They are the first lane's.
                if stage.host:
                    stage.host.wait()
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
                return self._profiler.hand_in()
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
        table, host = self._weights.tensors, self._stage.host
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
                tags, self._released = tags - self._released, self._released | tags
                return sum(self._memories[tag].release() for tag in tags)
            case ResumeMemory(tags):
                for tag in tags & self._released:
                    self._memories[tag].resume()
                    self._released.remove(tag)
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
