"""Profiling sessions. The engine only records traces; admin merges them and sums them up."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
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
_STEPS_PER_TRACE = 16  # Saving a trace stalls the loop, for a time that grows with its length.
_MAX_BYTES = 512 << 20
_MAX_SECONDS = 3600


@dataclass(slots=True)
class _Session:
    """The progress of one profiling session."""

    options: StartProfile
    deadline: float
    recorded_steps: Counter[str] = field(default_factory=Counter)  # By stage.
    num_skipped_steps: int = 0
    num_traces: int = 0
    num_bytes: int = 0
    error: str = ""

    @property
    def is_over(self) -> bool:
        if self.error or self.num_bytes > _MAX_BYTES or time.monotonic() > self.deadline:
            return True
        wanted = self.options.num_steps
        if not wanted:
            return False
        if self.options.by_stage:  # One request has few prefill steps, and should be enough.
            return self.recorded_steps["decode"] >= wanted and self.recorded_steps["prompt"] > 0
        return self.recorded_steps["all"] >= wanted


@dataclass(slots=True)
class _Trace:
    """The recording of a few consecutive steps of one stage, which becomes one file."""

    profile: torch.profiler.profile
    stage: str
    num_steps: int = 0


class Profiler:
    """Records steps with torch's profiler, on this rank and on all its workers."""

    def __init__(self, *, on_gpu: bool, workers: Workers | None = None, replica: int = 0) -> None:
        self._on_gpu = on_gpu
        self._workers = workers or Workers()
        self._replica = replica
        self._session: _Session | None = None
        self._trace: _Trace | None = None

    def start(self, options: StartProfile) -> None:
        self.stop()  # Admin allows one session at a time, so it has forgotten any other.
        deadline = time.monotonic() + (options.duration_seconds or _MAX_SECONDS)
        self._session = _Session(options, deadline)
        self._workers.send(options)

    def stop(self, folder: str | None = None) -> None:
        """Ends the session that writes to `folder`, or with None, any."""
        session = self._session
        if not session or folder not in (None, session.options.folder):
            return
        self._save_trace(session)
        self._session = None
        folder = session.options.folder
        traces_by_rank = self._workers.call_all(StopProfile(folder))
        try:
            for rank, traces in enumerate(traces_by_rank, 1):
                for name, data in traces.items():
                    # A name ends in its number of steps, which rank 0's traces have counted.
                    stem = f"{self._replica:03}.{rank:04}.{name.rpartition('-')[0]}"
                    Path(folder, f"{stem}-0.json").write_bytes(data)
            write_private(Path(folder, PROFILE_DONE), session.error)
        except OSError as error:
            log.error("Cannot end the profile in %s: %s", folder, error.strerror)

    def tick(self, *, is_idle: bool) -> None:
        """Called between steps. A trace ends when the work does, so that no wait is recorded."""
        session = self._session
        if not session:
            return
        if is_idle or (self._trace and self._trace.num_steps >= _STEPS_PER_TRACE):
            self._save_trace(session)
        if session.is_over:
            self.stop()

    @contextmanager
    def step(self, plan: Plan) -> Iterator[None]:
        """Surrounds the launch of one step."""
        if not (self._session and self._begin_step(self._session, plan.kind)):
            yield
            return
        with torch.profiler.record_function(f"{plan.kind} step"):
            yield

    def _begin_step(self, session: _Session, kind: str) -> bool:
        """Returns whether this step is recorded."""
        options = session.options
        stage = kind if options.by_stage else "all"
        if self._trace and stage != self._trace.stage:
            self._save_trace(session)
        if session.num_skipped_steps < options.start_step:
            session.num_skipped_steps += 1
            return False
        if options.num_steps and session.recorded_steps[stage] >= options.num_steps:
            self._save_trace(session)
            return False
        if not self._trace:
            self._trace = _Trace(self._new_profile(options), stage)
            self._trace.profile.start()
        session.recorded_steps[stage] += 1
        self._trace.num_steps += 1
        return True

    def _new_profile(self, options: StartProfile) -> torch.profiler.profile:
        activities = []
        if "CPU" in options.activities or not self._on_gpu:
            activities.append(ProfilerActivity.CPU)
        if "GPU" in options.activities and self._on_gpu:
            activities.append(ProfilerActivity.CUDA)
        return torch.profiler.profile(
            activities=activities,
            profile_memory="MEM" in options.activities,
            with_stack=options.with_stack,
            record_shapes=options.record_shapes,
        )

    def _save_trace(self, session: _Session) -> None:
        trace, self._trace = self._trace, None
        if not trace:
            return
        session.num_traces += 1
        name = f"{self._replica:03}.{session.num_traces:06}-{trace.stage}-{trace.num_steps}.json"
        path = Path(session.options.folder, name)
        try:
            trace.profile.stop()
            trace.profile.export_chrome_trace(str(path))
            session.num_bytes += path.stat().st_size
        except (OSError, RuntimeError) as error:
            session.error = f"cannot save the trace: {error}"


class WorkerProfiler(Profiler):
    """A worker rank's profiler. It may be on another machine, so rank 0 fetches its traces."""

    def __init__(self, *, on_gpu: bool) -> None:
        super().__init__(on_gpu=on_gpu)
        self._folder: TemporaryDirectory[str] | None = None

    def start(self, options: StartProfile) -> None:
        self.take_traces()
        self._folder = TemporaryDirectory(prefix="appliance-profile-")
        super().start(replace(options, folder=self._folder.name))

    def take_traces(self) -> dict[str, bytes]:
        """Ends any session, and returns its traces by name."""
        self.stop()
        folder, self._folder = self._folder, None
        if not folder:
            return {}
        with folder as name:
            return {path.stem: path.read_bytes() for path in Path(name).glob("*.json")}
