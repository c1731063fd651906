"""Checked tensors that wait for their commit: in borrowed KV pages, or else in host memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, starmap

import torch
from torch import Tensor

from appliance.kernels.download import Fence
from appliance.models.weight_table import WeightTable
from appliance.protocol.commands import RefusedError
from appliance.weight_sync.checksum import CHUNK, chunk_sum

Stash = Callable[[list[Tensor], Tensor, Tensor], list[int | None]]  # The GPU's kernel.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True, slots=True)
class Staged:
    checksum: int
    values: Tensor  # Flat on the host; or all cells of the KV pool,
    cells: Tensor | None  # of which these are ours.
    staging: int = 0  # Under this number, the other ranks hold their parts.

    def write(self, target: Tensor) -> None:
        """Fills `target` with as many of the first elements as it holds."""
        flat = target.view(-1)
        if self.cells is None:
            flat.copy_(self.values[: len(flat)], non_blocking=flat.is_cuda)
            return
        width = self.values.shape[1]
        whole, rest = divmod(len(flat), width)
        rows = flat[: whole * width].view(whole, width)
        if whole:
            torch.index_select(self.values, 0, self.cells[:whole], out=rows)
        if rest:
            flat[-rest:] = self.values[self.cells[whole : whole + 1], :rest][0]


class Staging:
    """One call's. A cell is the keys, or the values, of one page in one layer."""

    def __init__(
        self, weights: WeightTable, kv: Tensor, number: int = 0, stash: Stash | None = None
    ) -> None:
        self.number = number
        self._stash = stash
        self.on_put: Callable[[str, Tensor], None] = lambda name, whole: None
        self.tensors: dict[str, Staged] = {}
        self.pages: list[int] = []
        self._weights = weights
        self._table = weights.tensors
        self._is_quantized = not all(map(torch.is_floating_point, weights.global_tensors.values()))
        self._kv = kv
        self._width = math.prod(kv.shape[3:])
        self._page_cells = math.prod(kv.shape[:2])
        self._free_cells = torch.empty(0, dtype=torch.int64)

    def pages_for(self, names: Sequence[str]) -> int:
        owns = [own for name in names for own in self._weights.table_names(name)]
        targets = [self._table[own] for n in owns if (own := self.table_name(n)) in self._table]
        targets = [target for target in targets if target.dtype == self._kv.dtype]
        cells = sum(-(-target.numel() // self._width) for target in targets)
        return -(-cells // self._page_cells) if self._page_cells else 0

    def borrow(self, pages: list[int]) -> None:
        self.pages = pages
        parts = torch.arange(self._page_cells)[:, None] * self._kv.shape[2]
        cells = parts + torch.tensor(pages, dtype=torch.int64)
        self._free_cells = cells.flatten().to(self._kv.device)

    def table_name(self, name: str) -> str:
        """Trainers send a tied head under both of its names."""
        return self._weights.tied_names.get(name, name)

    def put(self, name: str, tensor: Tensor) -> None:
        self.put_all([(name, tensor)])

    def put_all(self, tensors: list[tuple[str, Tensor]]) -> None:
        """Those that need only a copy within the device get it together."""
        if self._is_quantized:
            raise RefusedError("the model is quantized, and its weights cannot be changed")
        ready: dict[str, tuple[Tensor, Tensor]] = {}
        for name, tensor in chain.from_iterable(starmap(self._weights.table_tensors, tensors)):
            dtype = self._check(name, tensor, is_repeated=name in self.tensors or name in ready)
            is_alike = tensor.device == self._kv.device and tensor.dtype == dtype
            is_plain = (
                self._weights.global_tensors is self._table and tensor.is_contiguous() and is_alike
            )
            if self._stash and is_plain and (cells := self._take(tensor, dtype)) is not None:
                ready[name] = tensor, cells
            else:
                self._put(name, tensor, dtype)
        if self._stash and ready:
            (values, places), pool = (
                zip(*ready.values(), strict=True),
                self._kv.view(-1, self._width),
            )
            sums = self._stash([*values], pool, torch.cat(places))
            for name, cells, total in zip(ready, places, sums, strict=True):
                if total is None:
                    raise _not_finite(name, pool.dtype)
                self.tensors[name] = Staged(total, pool, cells, self.number)

    def put_part(self, name: str, part: Tensor) -> None:
        """On another rank than the first, which checks names and shapes."""
        self.tensors[name] = self._store(name, part, self._table[name].dtype)

    def _check(self, name: str, tensor: Tensor, is_repeated: bool) -> torch.dtype:
        """Returns the type that it is to have."""
        target = self._weights.global_tensors.get(self.table_name(name))
        if target is None:
            raise RefusedError(f"the model has no tensor named {name[:200]!r}")
        if tensor.shape != target.shape:
            shapes = f"{list(tensor.shape)}, but the model's is {list(target.shape)}"
            raise RefusedError(f"{name} has shape {shapes}")
        if tensor.dtype not in _FLOATS:
            raise RefusedError(f"{name} is of type {tensor.dtype}: send 16- or 32-bit floats")
        if is_repeated:
            raise RefusedError(f"{name} is sent twice")
        return target.dtype

    def _put(self, name: str, tensor: Tensor, dtype: torch.dtype) -> None:
        part = self._weights.local_shard(self.table_name(name), tensor)
        staged = self._store(name, tensor[:0] if part is None else part, dtype)
        if part is not tensor:  # The checksum, and the check, are of the whole.
            total = sum(chunk_sum(*item) for item in self._chunks(name, tensor, dtype))
            staged = replace(staged, checksum=total % 2**64)
        self.tensors[name] = staged
        self.on_put(self.table_name(name), tensor)

    def _take(self, tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
        """Cells for it, if there are enough."""
        count = -(-tensor.numel() // self._width)
        if not (0 < count <= len(self._free_cells) and dtype == self._kv.dtype):
            return None
        cells, self._free_cells = self._free_cells[:count], self._free_cells[count:]
        return cells

    def _store(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Staged:
        cells, total = self._take(tensor, dtype), 0
        if cells is not None:
            values = self._kv.view(-1, self._width)
        else:
            values = torch.empty(tensor.numel(), dtype=dtype, pin_memory=self._kv.is_cuda)
        for chunk, first in self._chunks(name, tensor, dtype):
            total += chunk_sum(chunk, first)
            if cells is None:
                values[first : first + len(chunk)].copy_(chunk)
                continue
            if missing := -len(chunk) % self._width:
                chunk = torch.cat([chunk, chunk.new_zeros(missing)])
            rows = chunk.view(-1, self._width)
            values.index_copy_(0, cells[first // self._width :][: len(rows)], rows)
        Fence(self._kv.device).wait()  # Its sender may now reuse `tensor`.
        return Staged(total % 2**64, values, cells, self.number)

    def _chunks(
        self, name: str, tensor: Tensor, dtype: torch.dtype
    ) -> Iterator[tuple[Tensor, int]]:
        """On the device, each with the index of its first element."""
        flat, size = tensor.contiguous().view(-1), max(CHUNK // self._width, 1) * self._width
        for first in range(0, len(flat), size):
            chunk = flat[first : first + size].to(self._kv.device).to(dtype)
            if not chunk.isfinite().all():  # Before it is stored: masks do not hide a NaN in KV.
                raise _not_finite(name, dtype)
            yield chunk, first


def _not_finite(name: str, dtype: torch.dtype) -> RefusedError:
    return RefusedError(f"{name} holds NaN or infinite values, as {dtype}")


def combine(stagings: Sequence[Staging]) -> dict[str, Staged]:
    """By the table's names. A later call's tensor replaces an earlier one's."""
    tensors = {name: staged for staging in stagings for name, staged in staging.tensors.items()}
    for name in list(tensors):
        if (own := stagings[0].table_name(name)) != name:
            second = tensors.pop(name)
            if tensors.setdefault(own, second).checksum != second.checksum:
                raise RefusedError(f"{name} differs from {own}, but they are tied")
    return tensors
