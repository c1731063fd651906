"""Receives an update call's tensors into a staging, from whichever source the call names."""

import threading
from collections.abc import Iterable
from concurrent.futures import wait
from functools import partial
from pathlib import Path

from appliance.distributed.worker_links import wait_for_all
from appliance.kernels.download import Fence
from appliance.protocol.commands import RefusedError
from appliance.protocol.weights import Broadcast, Files, Payload, Restore, UpdateSource, Version
from appliance.protocol.workers import ReceiveShards
from appliance.weight_sync.files import read_files, tensor_names
from appliance.weight_sync.loop_calls import LoopCalls
from appliance.weight_sync.pickles import open_on_device, read_pickle
from appliance.weight_sync.quantization import require_updatable
from appliance.weight_sync.staging import Staging
from appliance.weight_sync.target import UpdateTarget
from appliance.weight_sync.trainer_group import TrainerGroup
from appliance.weight_sync.transaction import Transport

# A call may announce so many times the model's bytes. A mistaken one below that is still received.
_MAX_BROADCAST_FACTOR = 16


class WeightReceiver:
    """Fills stagings while the engine serves, and borrows and returns their KV pages.

    It keeps no state, so any number of calls may receive side by side.
    """

    def __init__(self, target: UpdateTarget, loop: LoopCalls) -> None:
        self._target = target
        self._loop = loop
        self._weights = target.registry.weights
        self._global_weights = target.registry.global_weights

    def new_staging(self, transport: Transport) -> Staging:
        is_broadcast = isinstance(transport, TrainerGroup)
        return self._global_weights.new_staging(self._target.kv_pool, is_broadcast=is_broadcast)

    def receive(self, source: UpdateSource | None, transport: Transport, staging: Staging) -> None:
        """Stages all tensors of `source`. After an error too, the caller must `release`."""
        if source and not isinstance(source, Broadcast):  # That must be received in any case.
            require_updatable(self._weights)
        match source:
            case Broadcast():
                assert isinstance(transport, TrainerGroup)
                self._receive_broadcast(source, transport, staging)
            case Payload(path, pickled=True):
                self._receive_ipc_handles(Path(path), staging)
            case Payload(path):
                self._receive_files([path], staging)
            case Files(_, paths):
                self._receive_files(paths, staging)
            case Restore(version):
                self._receive_version(version, staging)

    def release(self, stagings: list[Staging]) -> None:
        """Drops stagings on all ranks, and returns their pages to the KV cache."""
        self._global_weights.drop(stagings)
        pages = [page for staging in stagings for page in staging.give_up_pages()]
        if pages:
            # This thread's stream may still use them, and the steps run on another.
            Fence(self._target.kv_pool.device).wait()
            self._loop.post(partial(self._target.scheduler.kv.take_back, pages))

    def _receive_broadcast(
        self, broadcast: Broadcast, group: TrainerGroup, staging: Staging
    ) -> None:
        self._open(staging, broadcast.names)
        model_bytes = sum(tensor.nbytes for tensor in self._weights.global_tensors.values())
        max_bytes = _MAX_BROADCAST_FACTOR * model_bytes
        task = ReceiveShards(staging.id, broadcast, max_bytes)
        worker_receives = self._global_weights.workers.submit_all(task)
        try:
            group.receive(broadcast, max_bytes, staging.put)
        finally:
            wait(worker_receives)  # They may be writing to pages that an error would give back.
        wait_for_all(worker_receives)

    def _receive_ipc_handles(self, path: Path, staging: Staging) -> None:
        open_handle = partial(open_on_device, self._target.kv_pool.device)
        tensors = read_pickle(path.read_bytes(), open_handle)
        self._open(staging, [name for name, _ in tensors])
        staging.put_all(tensors)
        # Closing a handle waits for the device, and nobody need wait for that.
        threading.Thread(target=tensors.clear, daemon=True).start()

    def _receive_files(self, paths: list[str], staging: Staging) -> None:
        self._open(staging, tensor_names(paths))
        for name, tensor in read_files(paths, is_wanted=self._weights.table_name):
            staging.put(name, tensor)

    def _receive_version(self, version: Version, staging: Staging) -> None:
        self._open(staging, self._weights.global_tensors)
        for name, tensor in self._target.registry.read(version):
            staging.put_stored(name, tensor)
        checksums = {name: staged.checksum for name, staged in staging.tensors.items()}
        registry = self._target.registry
        if version.checksum and not registry.has_checksum(
            version.checksum, checksums, staging.tensors
        ):
            raise RefusedError("its files have changed since it was made")

    def _open(self, staging: Staging, names: Iterable[str]) -> None:
        """Borrows KV pages for these tensors, and opens the staging on all ranks."""
        num_pages = staging.pages_for(list(names))
        staging.borrow(self._loop.call(partial(self._lend_pages, num_pages)))
        self._global_weights.open(staging)

    def _lend_pages(self, num_pages: int) -> list[int]:
        """Runs on the engine's loop. A sleeping engine's KV pool may be gone."""
        scheduler = self._target.scheduler
        if scheduler.gate.is_asleep:
            return []
        return scheduler.kv.lend(num_pages, self._target.max_request_tokens)
