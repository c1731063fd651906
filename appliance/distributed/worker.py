"""The main loop of a worker rank, which is any rank but the first."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import NoReturn, assert_never

import torch

from appliance.config.errors import first_line
from appliance.distributed.communicator import Communicator
from appliance.distributed.worker_links import DriverLink
from appliance.engine.profiler import WorkerProfiler
from appliance.kernels.download import Fence, from_bytes
from appliance.models.sharded_weights import ShardedWeights
from appliance.protocol import workers as tasks
from appliance.protocol.commands import RefusedError, SetLogLevel, StartProfile, StopProfile
from appliance.protocol.plan import FULL_ATTENTION
from appliance.protocol.weights import ReleaseMemory, ResumeMemory
from appliance.runner.device_state import DeviceState
from appliance.runner.graph_sizes import GraphSizes
from appliance.runner.lora.adapter_store import AdapterShard
from appliance.runner.sharded_head import ShardedHead
from appliance.runner.sleep import ReleasableMemory
from appliance.runner.stage import Stage
from appliance.telemetry.logs import set_log_level
from appliance.weight_sync.worker_updater import WorkerUpdater

log = logging.getLogger(__name__)
_MAX_BACKGROUND_THREADS = 512  # Each of a trainer's calls may hold one for long.


class Worker:
    """A rank that runs its shard of the model as rank 0 tells it, and decides nothing."""

    def __init__(
        self,
        driver: DriverLink,
        *,
        weights: ShardedWeights,
        state: DeviceState,
        stage: Stage,
        head: ShardedHead | None,
        communicator: Communicator,
    ) -> None:
        on_gpu = communicator.device.type == "cuda"
        self._driver = driver
        self._weights = weights
        self._state = state
        self._stage = stage
        self._head = head
        self._communicator = communicator
        self._device = communicator.device
        self._background_stream = torch.cuda.Stream() if on_gpu else None
        self._profiler = WorkerProfiler(on_gpu=on_gpu)
        self._memory = ReleasableMemory(weights.tensors.values(), state.scratch)
        self._updater = WorkerUpdater(weights, state.kv.pools[FULL_ATTENTION], state.host_pages)

    def run(self) -> NoReturn:
        threads = ThreadPoolExecutor(_MAX_BACKGROUND_THREADS)
        while True:
            message = self._driver.next_task()
            task = message.task
            if isinstance(task, tasks.BackgroundTask):
                threads.submit(self._run_in_thread, message.id, task)
            else:  # An error here ends the process, and with it the engine.
                self._driver.acknowledge(message.id, self._run_ordered(task))

    def _run_ordered(self, task: tasks.OrderedTask) -> object:
        if isinstance(task, tasks.RunnerTask):
            self._run_on_device(task)
        elif isinstance(task, tasks.OrderedWeightTask):
            self._updater.run_ordered(task)
        else:
            return self._run_control(task)
        return None

    def _run_on_device(self, task: tasks.RunnerTask) -> None:
        match task:
            case tasks.Step():
                self._run_step(task)
            case tasks.ComputeLogits(slots):
                assert self._head
                self._head.follow(slots)
            case tasks.LoadAdapter():
                adapters = self._state.adapters
                values = from_bytes(task.values, adapters.arena.dtype)
                shard = AdapterShard(values, torch.tensor(task.table))
                adapters.load(task.slot, task.offset, shard, changes_head=task.changes_head)
            case tasks.CaptureGraphs(decode_rows, prefill_tokens):
                sizes = GraphSizes(decode=decode_rows, prefill=prefill_tokens)
                self._stage.graphs.capture_all(sizes)
            case tasks.ResetGraphs(recaptures):
                Fence(self._device).wait()  # A step may still be replaying one.
                if recaptures:
                    self._stage.recapture_graphs()
                else:
                    self._stage.graphs.free()
            case tasks.ResizePools(num_pages):
                self._state.resize_pools(num_pages)
            case tasks.MoveExperts(layer, expert_map):
                self._weights.move_experts(layer, expert_map, self._communicator)
                Fence(self._device).wait()
            case tasks.SavePages(moves):
                assert self._state.host_pages
                self._state.host_pages.save(moves)
            case _:
                assert_never(task)

    def _run_step(self, step: tasks.Step) -> None:
        plan = step.to_plan()
        padding = self._stage.graphs.sizes.padding(plan)
        with self._profiler.step(plan):
            self._state.apply(plan, padding)
            self._stage.follow(plan, padding, step.graph)
        self._profiler.tick(is_idle=False)

    def _run_control(self, task: tasks.ControlTask) -> object:
        match task:
            case tasks.DescribeRank():
                host_pages = self._state.host_pages
                return tasks.RankDescription(
                    checksums=self._weights.checksums,
                    host_page_bytes=host_pages.page_bytes if host_pages else 0,
                )
            case tasks.ClearClipCount():
                assert self._state.kv.clip_counter
                self._state.kv.clip_counter.clear()
            case tasks.ReadClipCount():
                assert self._state.kv.clip_counter
                return self._state.kv.clip_counter.read()
            case StartProfile():
                self._profiler.start(task)
            case StopProfile():
                return self._profiler.take_traces()
            case SetLogLevel(level):
                set_log_level(level)
            case _:
                assert_never(task)
        return None

    def _run_in_thread(self, task_id: int | None, task: tasks.BackgroundTask) -> None:
        """Runs a background task on a stream beside the steps'. An error is only reported."""
        stream = self._background_stream
        try:
            if stream:
                torch.cuda.set_device(self._device)
            with torch.cuda.stream(stream) if stream else nullcontext():
                self._driver.acknowledge(task_id, self._run_background(task))
        except RefusedError as error:
            self._driver.refuse(task_id, error)
        except Exception as error:  # Out of memory, most likely. Serving goes on.
            log.exception("%s failed", type(task).__name__)
            self._driver.refuse(task_id, RefusedError(first_line(error)[:300]))

    def _run_background(self, task: tasks.BackgroundTask) -> object:
        host_pages = self._state.host_pages
        match task:
            case ReleaseMemory(tags):
                return sum(self._memory.release(tag) for tag in tags)
            case ResumeMemory(tags):
                for tag in tags:
                    self._memory.resume(tag)
            case tasks.ReadPage(host_slot):
                return host_pages.view(host_slot) if host_pages else None
            case tasks.WritePage(host_slot, data):
                assert host_pages
                host_pages.view(host_slot)[:] = data
            case tasks.ResizeHostPages(num_slots):
                assert host_pages
                host_pages.resize(num_slots)
            case _:
                return self._updater.run_background(task)
        return None
