"""Joins the parts that the engine recorded into Chrome traces, and summarizes them."""

import gzip
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from admin.profiles.models import Kernel, SessionSummary, Summary

Event = dict[str, Any]
_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_NUM_TOP_KERNELS = 20


def trace_file(folder: Path, stage: str | None) -> Path:
    return folder / f"{stage or 'all'}.trace.json.gz"


class _Totals:
    """The running totals behind a `Summary`."""

    def __init__(self) -> None:
        self.steps = 0
        self._wall_us = 0.0
        self._busy_us = 0.0
        self._calls: Counter[str] = Counter()
        self._kernel_us: defaultdict[str, float] = defaultdict(float)

    def add(self, steps: int, events: list[Event]) -> None:
        """Adds a part's events: the GPU's if it did anything, or else the CPU's operators."""
        timed = [event for event in events if event.get("ph") == "X"]
        work = [event for event in timed if event.get("cat") in _GPU_CATEGORIES]
        is_cpu = not work
        if is_cpu:
            work = [event for event in timed if event.get("cat") == "cpu_op"]
        self.steps += steps
        if not work:
            return
        work.sort(key=lambda event: (event["ts"], -event["dur"]))
        busy_until = work[0]["ts"]
        for event in work:
            end = event["ts"] + event["dur"]
            if is_cpu and event["ts"] < busy_until:  # An operator that another one called.
                continue
            # With PDL, a kernel starts early and waits for the one before it.
            exclusive_us = max(end - max(event["ts"], busy_until), 0)
            self._busy_us += exclusive_us
            busy_until = max(busy_until, end)
            self._calls[event["name"]] += 1
            self._kernel_us[event["name"]] += exclusive_us
        self._wall_us += busy_until - work[0]["ts"]

    def summary(self) -> Summary:
        total = sum(self._kernel_us.values()) or 1
        top = sorted(self._kernel_us.items(), key=lambda item: -item[1])[:_NUM_TOP_KERNELS]
        return Summary(
            steps=self.steps,
            wall_ms=round(self._wall_us / 1e3, 3),
            idle_share=round(1 - self._busy_us / self._wall_us, 4) if self._wall_us else 1.0,
            top_kernels=[
                Kernel(
                    name=name[:200],
                    calls=self._calls[name],
                    total_ms=round(time_us / 1e3, 3),
                    share=round(time_us / total, 4),
                )
                for name, time_us in top
            ],
        )


def parts(folder: Path) -> list[Path]:
    """The files that the engine recorded, each named NUMBER-STAGE-STEPS.json.

    Only those of a rank 0 have steps, and are summarized.
    """
    return sorted(folder.glob("*-*-*.json"))


def assemble(folder: Path, by_stage: bool) -> SessionSummary:
    """Writes the traces, and returns their summary. One part is in memory at a time."""
    names = ["all", "prompt", "decode"] if by_stage else ["all"]
    totals = {name: _Totals() for name in names}
    separators = dict.fromkeys(totals, b"")
    with ExitStack() as stack:
        files = {
            name: stack.enter_context(gzip.open(trace_file(folder, name), "wb", compresslevel=3))
            for name in names
        }
        for file in files.values():
            file.write(b'{"displayTimeUnit":"ms","traceEvents":[')
        for number, part in enumerate(parts(folder)):
            _, stage, steps = part.stem.split("-")
            events = msgspec.json.decode(part.read_bytes().decode(errors="replace"))["traceEvents"]
            for event in events:
                if isinstance(event.get("id"), int):  # Flow ids may start afresh in each part.
                    event["id"] += number << 32
            if not events:
                continue
            data = msgspec.json.encode(events)[1:-1]  # Without the list's brackets.
            for name in {"all", stage}:
                if int(steps):
                    totals[name].add(int(steps), events)
                files[name].write(separators[name] + data)
                separators[name] = b","
        for file in files.values():
            file.write(b"]}")
    overall = totals.pop("all").summary()
    stages = {stage: total.summary() for stage, total in totals.items()}
    return SessionSummary(**overall.model_dump(), stages=stages or None)
