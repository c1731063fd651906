"""The LoRA adapters in host memory. They are read from disk off the engine's loop."""

import json
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from appliance.config.engine import AdapterConfig
from appliance.config.errors import first_line
from appliance.config.layout import adaptable_modules, local_spec, packed_size
from appliance.config.model import HEAD, DecoderSpec, ModelSpec
from appliance.config.parallel import ParallelConfig
from appliance.config.paths import adapter_file
from appliance.config.sharding import vocabulary_shard_size
from appliance.layers.shards import shard_adapter
from appliance.protocol.plan import HostAdapter, PrerequisiteError
from appliance.runner.memory import free_and_total
from appliance.telemetry.metrics import AdapterMetrics

_HOST_SHARE = 0.25  # Of the host memory that is free at the start.
_Matrices = dict[str, tuple[Tensor, Tensor]]  # A and B, by module.


class AdapterShard(NamedTuple):
    """One rank's part of an adapter, laid out as the device's arena wants it."""

    values: Tensor
    table: Tensor  # [modules, 2]: offset in `values`, and LoRA rank.


@dataclass(frozen=True, slots=True)
class PackedAdapter:
    """A `HostAdapter`."""

    shards: list[AdapterShard]  # By rank.
    changes_head: bool

    @property
    def size(self) -> int:
        return max(len(shard.values) for shard in self.shards)


class AdapterStore:
    """An LRU cache of adapters, by digest. A future keeps its adapter alive, evicted or not."""

    def __init__(
        self,
        config: AdapterConfig,
        spec: ModelSpec,
        *,
        dtype: torch.dtype,
        pins_memory: bool,
        parallel: ParallelConfig,
        metrics: AdapterMetrics,
    ) -> None:
        self._config = config
        self._spec = spec
        self._dtype = dtype
        self._pins_memory = pins_memory
        self._parallel = parallel
        self._metrics = metrics
        own_spec = local_spec(spec, parallel) if isinstance(spec, DecoderSpec) else spec
        self._modules = adaptable_modules(own_spec)
        if isinstance(spec, DecoderSpec) and parallel.tp_size > 1:
            self._modules[HEAD] = spec.hidden_size, vocabulary_shard_size(spec.vocab_size, parallel)
        self._max_bytes = free_and_total(torch.device("cpu"))[0] * _HOST_SHARE
        if pins_memory:  # Torch rounds a pinned block up to a power of two.
            self._max_bytes /= 2
        self._readers = ThreadPoolExecutor(max_workers=2, thread_name_prefix="adapters")
        self._lock = threading.Lock()
        self._futures: dict[str, Future[HostAdapter]] = {}
        self._bytes: OrderedDict[str, int] = OrderedDict()  # Least recently used first.

    @property
    def digests(self) -> list[str]:
        """Of the adapters that are in host memory."""
        with self._lock:
            return list(self._bytes)

    def fetch(self, digest: str) -> Future[HostAdapter]:
        with self._lock:
            if digest in self._bytes:
                self._bytes.move_to_end(digest)
            elif digest not in self._futures:
                self._futures[digest] = self._readers.submit(self._load, digest)
            return self._futures[digest]

    def fetch_blank(self, _digest: str) -> Future[HostAdapter]:
        """Returns an adapter for the warmup, which changes nothing but runs the LoRA kernels."""
        future = Future[HostAdapter]()
        future.set_result(PackedAdapter(self._shards({}), changes_head=True))
        return future

    def _load(self, digest: str) -> HostAdapter:
        started = time.monotonic()
        try:
            adapter = self._read(digest)
        except (SafetensorError, OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
            with self._lock:
                del self._futures[digest]
            reason = first_line(error).replace(self._config.folder, "adapters")
            raise PrerequisiteError(f"the adapter's stored copy is unreadable ({reason})") from None
        with self._lock:
            self._bytes[digest] = sum(shard.values.nbytes for shard in adapter.shards)
            while len(self._bytes) > 1 and self._is_over_limit():
                oldest, _ = self._bytes.popitem(last=False)
                del self._futures[oldest]
            self._metrics.read(time.monotonic() - started, len(self._bytes))
        return adapter

    def _is_over_limit(self) -> bool:
        if self._config.max_on_host:
            return len(self._bytes) > self._config.max_on_host
        return sum(self._bytes.values()) > self._max_bytes

    def _read(self, digest: str) -> PackedAdapter:
        matrices: _Matrices = {}
        with safe_open(adapter_file(self._config.folder, digest), framework="pt") as file:
            scales: dict[str, float] = json.loads(file.metadata()["scales"])
            for module, scale in scales.items():
                scaled_b = file.get_tensor(f"{module}.B").float() * scale
                matrices[module] = file.get_tensor(f"{module}.A"), scaled_b
        return PackedAdapter(self._shards(matrices), changes_head=HEAD in matrices)

    def _shards(self, matrices: _Matrices) -> list[AdapterShard]:
        ranks = range(self._parallel.world_size)
        return [self._pack(matrices, self._parallel.with_rank(rank)) for rank in ranks]

    def _pack(self, matrices: _Matrices, parallel: ParallelConfig) -> AdapterShard:
        """A rank has the columns of A and of B that go with its part of each module."""
        assert isinstance(self._spec, DecoderSpec)
        matrices = shard_adapter(self._spec, matrices, parallel)
        table = dict.fromkeys(self._modules, (0, 0))
        size = 0
        for module, (a, _) in matrices.items():
            table[module] = size, len(a)
            size += packed_size(len(a), *self._modules[module])
        is_pinned = self._pins_memory and parallel.rank == 0  # The others' go through a socket.
        values = torch.empty(size, dtype=self._dtype, pin_memory=is_pinned)
        for module, pair in matrices.items():
            start, lora_rank = table[module]
            for matrix, width in zip(pair, self._modules[module], strict=True):
                values[start : start + lora_rank * width].view(lora_rank, width).copy_(matrix)
                start += lora_rank * width
        return AdapterShard(values, torch.tensor(list(table.values())))
