"""Profiling sessions. The engine only records; admin merges the parts and sums them up."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from msgspec.structs import replace
from torch.profiler import ProfilerActivity

from appliance.config.private_files import write_private
from appliance.distributed.worker_links import Workers
from appliance.protocol.commands import PROFILE_DONE, StartProfile, StopProfile
from appliance.protocol.plan import Plan

log = logging.getLogger(__name__)
_PART_STEPS = 16  # Saving a part stalls the loop, for a time that grows with its length.
_MAX_BYTES = 512 << 20
_MAX_SECONDS = 3600


class Profiler:
    def __init__(self, on_gpu: bool, workers: Workers | None = None, replica: int = 0) -> None:
        self._workers = workers or Workers()
        self._replica = replica
        self._on_gpu = on_gpu
        self._order: StartProfile | None = None
        self._deadline = 0.0
        self._error = ""
        self._steps: Counter[str] = Counter()
        self._skipped = self._bytes = self._parts = 0
        self._part: torch.profiler.profile | None = None
        self._part_stage = ""
        self._part_steps = 0

    def start(self, order: StartProfile) -> None:
        self.stop()  # Admin allows one session at a time, so it has forgotten any other.
        self._order, self._steps, self._error = order, Counter(), ""
        self._skipped = self._bytes = self._parts = 0
        self._deadline = time.monotonic() + (order.duration_seconds or _MAX_SECONDS)
        self._workers.tell(order)

    def stop(self, folder: str | None = None) -> None:
        if self._order and folder in (None, self._order.folder):
            self._save_part()
            order, self._order = self._order, None
            others = self._workers.ask(StopProfile(order.folder))
            try:
                for rank, parts in enumerate(others, 1):
                    for name, data in parts.items():  # With no steps, since ours count them.
                        stem = f"{self._replica:03}.{rank:04}.{name.rpartition('-')[0]}"
                        Path(order.folder, f"{stem}-0.json").write_bytes(data)
                write_private(Path(order.folder, PROFILE_DONE), self._error)
            except OSError as fault:
                log.error("Cannot end the profile in %s: %s", order.folder, fault.strerror)

    def tick(self, idle: bool) -> None:
        """Between steps. A part ends when the work does, so that no wait for it is recorded."""
        if self._order is None:
            return
        if idle or self._part_steps >= _PART_STEPS:
            self._save_part()
        if self._is_complete() or self._bytes > _MAX_BYTES or time.monotonic() > self._deadline:
            self.stop()

    @contextmanager
    def step(self, plan: Plan) -> Iterator[None]:
        if self._order is None or not self._record(self._order, plan.kind):
            yield
            return
        with torch.profiler.record_function(f"{plan.kind} step"):
            yield

    def _record(self, order: StartProfile, name: str) -> bool:
        stage = name if order.by_stage else "all"
        if stage != self._part_stage:
            self._save_part()
        if self._skipped < order.start_step:
            self._skipped += 1
            return False
        if order.num_steps and self._steps[stage] >= order.num_steps:
            self._save_part()
            return False
        if self._part is None:
            activities = (
                [ProfilerActivity.CPU] if "CPU" in order.activities or not self._on_gpu else []
            )
            activities += (
                [ProfilerActivity.CUDA] if "GPU" in order.activities and self._on_gpu else []
            )
            self._part = torch.profiler.profile(
                activities=activities,
                profile_memory="MEM" in order.activities,
                with_stack=order.with_stack,
                record_shapes=order.record_shapes,
            )
            self._part.start()
            self._part_stage = stage
        self._steps[stage] += 1
        self._part_steps += 1
        return True

    def _is_complete(self) -> bool:
        order, steps = self._order, self._steps
        if not order or not order.num_steps:
            return False
        if order.by_stage:  # One request has few prompt steps, and should be enough.
            return steps["decode"] >= order.num_steps and steps["prompt"] > 0
        return steps["all"] >= order.num_steps

    def _save_part(self) -> None:
        part, steps, self._part, self._part_steps = self._part, self._part_steps, None, 0
        if part is None or self._order is None:
            return
        self._parts += 1
        path = Path(
            self._order.folder,
            f"{self._replica:03}.{self._parts:06}-{self._part_stage}-{steps}.json",
        )
        try:
            part.stop()
            part.export_chrome_trace(str(path))
            self._bytes += path.stat().st_size
        except (OSError, RuntimeError) as error:
            self._error, self._deadline = f"cannot save the trace: {error}", 0


class FollowerProfiler(Profiler):
    """It may be on another machine, so it keeps its parts until rank 0 asks for them."""

    def __init__(self, on_gpu: bool) -> None:
        super().__init__(on_gpu)
        self._folder: TemporaryDirectory[str] | None = None

    def start(self, order: StartProfile) -> None:
        self.hand_in()
        self._folder = TemporaryDirectory(prefix="appliance-profile-")
        super().start(replace(order, folder=self._folder.name))

    def hand_in(self) -> dict[str, bytes]:
        self.stop()
        folder, self._folder = self._folder, None
        if not folder:
            return {}
        with folder as name:
            return {part.stem: part.read_bytes() for part in Path(name).glob("*.json")}
