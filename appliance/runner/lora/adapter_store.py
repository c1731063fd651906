"""Reads adapters from disk into host memory, off the loop, laid out as the device wants them."""

import json
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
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
from appliance.config.parallel import SINGLE_RANK, ParallelConfig
from appliance.config.paths import adapter_file
from appliance.layers.shards import shard_adapter
from appliance.protocol.plan import HostAdapter, PrerequisiteError
from appliance.runner.memory import free_and_total

_HOST_SHARE = 0.25  # Of what is free at the start.


class AdapterPart(NamedTuple):
    values: Tensor
    table: Tensor  # [modules, 2]: offset in `values`, and rank.


@dataclass(frozen=True, slots=True)
class PackedAdapter:
    parts: list[AdapterPart]  # By rank.
    changes_head: bool

    @property
    def size(self) -> int:
        return max(len(part.values) for part in self.parts)


class AdapterStore:
    """Keeps the most recently used. A ticket keeps its adapter alive, evicted or not."""

    def __init__(
        self,
        config: AdapterConfig,
        spec: ModelSpec,
        dtype: torch.dtype,
        pinned: bool,
        parallel: ParallelConfig = SINGLE_RANK,
    ) -> None:
        self.on_read: Callable[[float, int], None] = lambda seconds, on_host: None
        self._config = config
        self._spec = spec
        self._place = parallel
        self._modules = (
            adaptable_modules(local_spec(spec, parallel)) if isinstance(spec, DecoderSpec) else {}
        )
        self._dtype = dtype
        self._pinned = pinned
        # Torch rounds a pinned block up to a power of two.
        self._max_bytes = free_and_total(torch.device("cpu"))[0] * _HOST_SHARE / (1 + pinned)
        self._readers = ThreadPoolExecutor(max_workers=2, thread_name_prefix="adapters")
        self._lock = threading.Lock()
        self._tickets: dict[str, Future[HostAdapter]] = {}
        self._bytes: OrderedDict[str, int] = OrderedDict()  # Least recently used first.

    @property
    def digests(self) -> list[str]:
        with self._lock:
            return list(self._bytes)

    def fetch(self, digest: str) -> Future[HostAdapter]:
        with self._lock:
            if digest in self._bytes:
                self._bytes.move_to_end(digest)
            elif digest not in self._tickets:
                self._tickets[digest] = self._readers.submit(self._load, digest)
            return self._tickets[digest]

    def fetch_blank(self, _digest: str) -> Future[HostAdapter]:
        """An adapter that changes nothing, yet takes the kernels that any other does."""
        ticket = Future[HostAdapter]()
        ticket.set_result(PackedAdapter(self._parts({}), changes_head=True))
        return ticket

    def _load(self, digest: str) -> HostAdapter:
        started = time.monotonic()
        try:
            adapter = self._read(digest)
        except (SafetensorError, OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
            with self._lock:
                del self._tickets[digest]
            reason = first_line(error).replace(self._config.folder, "adapters")
            raise PrerequisiteError(f"the adapter's stored copy is unreadable ({reason})") from None
        with self._lock:
            self._bytes[digest] = sum(part.values.nbytes for part in adapter.parts)
            while len(self._bytes) > 1 and self._is_over_limit():
                del self._tickets[self._bytes.popitem(last=False)[0]]
            self.on_read(time.monotonic() - started, len(self._bytes))
        return adapter

    def _is_over_limit(self) -> bool:
        if self._config.max_on_host:
            return len(self._bytes) > self._config.max_on_host
        return sum(self._bytes.values()) > self._max_bytes

    def _read(self, digest: str) -> PackedAdapter:
        with safe_open(adapter_file(self._config.folder, digest), framework="pt") as file:
            scales: dict[str, float] = json.loads(file.metadata()["scales"])
            pairs = {m: (file.get_tensor(f"{m}.A"), file.get_tensor(f"{m}.B")) for m in scales}
        scaled = {module: (a, b.float() * scales[module]) for module, (a, b) in pairs.items()}
        return PackedAdapter(self._parts(scaled), HEAD in pairs)

    def _parts(self, pairs: dict[str, tuple[Tensor, Tensor]]) -> list[AdapterPart]:
        return [self._pack(pairs, self._place.at(rank)) for rank in range(self._place.world_size)]

    def _pack(
        self, pairs: dict[str, tuple[Tensor, Tensor]], parallel: ParallelConfig
    ) -> AdapterPart:
        """A rank has the columns of A and of B that go with its part of the module."""
        assert isinstance(self._spec, DecoderSpec)
        pairs = shard_adapter(self._spec, pairs, parallel)
        places, size = dict.fromkeys(self._modules, (0, 0)), 0
        for module, (a, _) in pairs.items():
            places[module] = size, len(a)
            size += packed_size(len(a), *self._modules[module])
        values = torch.empty(size, dtype=self._dtype, pin_memory=self._pinned and not parallel.rank)
        for module, pair in pairs.items():
            start, rank = places[module]
            for part, width in zip(pair, self._modules[module], strict=True):
                values[start : start + rank * width].view(rank, width).copy_(part)
                start += rank * width
        return AdapterPart(values, torch.tensor(list(places.values())))
