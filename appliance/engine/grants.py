"""Gives an engine the memory that the supervisor grants it, and reports how it is used."""

import logging
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

import torch

from appliance.config.errors import first_line
from appliance.engine.engine import Engine
from appliance.engine.sleep import SleepController
from appliance.protocol.memory import EngineUse, Grant

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.02
_LENGTH_POLL_SECONDS = 0.5  # Of an engine that is awake. The look takes a pass over all requests.
_OUTPUT_TOKENS = 4096  # The room that a request keeps beyond its present length.


class GrantFollower:
    """The engine's side of sharing a device. It runs in a thread of its own."""

    def __init__(
        self, engine: Engine, sleep: SleepController, last_request_at: Callable[[], float]
    ) -> None:
        self._engine = engine
        self._sleep = sleep
        self._last_request_at = last_request_at
        self._num_grants = 0
        self._busy_at = 0.0
        self._needed_pools = 0
        self._measured_at = 0.0

    def use(self) -> EngineUse:
        engine, sleep = self._engine, self._sleep
        now = time.monotonic()
        is_busy = not engine.scheduler.is_idle or bool(sleep.num_commands)
        if is_busy:
            self._busy_at = now
        if sleep.is_asleep or now > self._measured_at + _LENGTH_POLL_SECONDS:
            length = engine.scheduler.longest_length(_OUTPUT_TOKENS)
            self._needed_pools = engine.pools.scaling.bytes_for(length)
            self._measured_at = now
        return EngineUse(
            needs=engine.pools.needs,
            is_on_gpu=engine.info.device == "cuda",
            device_bytes=engine.pools.device_bytes,
            pool_bytes=None if sleep.is_asleep else engine.pools.num_bytes,
            has_copy=engine.memory.has_copy,
            num_grants=self._num_grants,
            is_busy=is_busy,
            used_at=0 if is_busy else round(max(self._busy_at, self._last_request_at()), 1),
            needed_pools=self._needed_pools,
            is_locked=sleep.is_locked,
            can_reload=engine.registry.active.recipe is not None,
        )

    def run(self, grants: SimpleQueue[Any], report: Callable[[EngineUse], None]) -> NoReturn:
        """Reports each change. It does nothing at all until a grant asks for reports."""
        device = self._engine.runner.kv_pool.device
        stream = None
        if device.type == "cuda":  # Its copies run beside the steps, and not among them.
            torch.cuda.set_device(device)
            stream = torch.cuda.Stream()
        reported = None
        timeout = None
        with torch.cuda.stream(stream) if stream else nullcontext():
            while True:
                with suppress(Empty):
                    grant = grants.get(timeout=timeout)
                    self._follow(grant)
                    timeout = _POLL_SECONDS if grant.reports_use else None
                if (use := self.use()) != reported:
                    report(use)
                    reported = use

    def _follow(self, grant: Grant) -> None:
        try:
            self._resize(grant.pool_bytes)
            if grant.keeps_copy:
                self._sleep.save_weights()
            else:
                self._engine.memory.drop_copy()
        except Exception as error:  # Out of memory, most likely. The report shows what it holds.
            log.error("Cannot change the model's memory: %s", first_line(error))
        self._num_grants += 1

    def _resize(self, pool_bytes: int | None) -> None:
        sleep, pools = self._sleep, self._engine.pools
        was_asleep = sleep.is_asleep
        old_info = pools.info
        started_at = time.monotonic()
        if pool_bytes is None:
            sleep.sleep()
        elif was_asleep:
            sleep.wake(pool_bytes)
        elif pool_bytes != pools.num_bytes:
            sleep.resize(pool_bytes)
        seconds = time.monotonic() - started_at
        if sleep.is_asleep != was_asleep:
            log.info("%s in %.2f s", "Awake" if was_asleep else "Asleep", seconds)
        if pools.info != old_info:
            log.info(
                f"The KV pool has {pools.info.max_total_tokens:,} tokens, for requests of up to "
                f"{pools.info.max_request_tokens:,}"
            )
