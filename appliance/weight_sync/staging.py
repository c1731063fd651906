"""Checked tensors that wait for their commit: in borrowed KV pages, or else in host memory.

The KV pool is [layers, keys and values, pages, ...]. A cell is the keys, or the values, of one page
in one layer, and a tensor takes as many cells as it needs, wherever they lie. The codes and scales
of a quantized matrix lie in cells as raw bytes, whatever the pool's dtype.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.kernels.download import Fence
from appliance.models.weight_table import WeightTable
from appliance.protocol.commands import RefusedError
from appliance.protocol.plan import cdiv
from appliance.weight_sync.checksum import CHECKSUM_MODULUS, CHUNK_ELEMENTS, chunk_checksum
from appliance.weight_sync.quantization import (
    not_finite_error,
    quantize_in_batches,
    require_updatable,
)

# Copies tensors into cells of the pool, and returns each one's checksum, or None if not finite.
StagingKernel = Callable[[list[Tensor], Tensor, Tensor], list[int | None]]
_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True, slots=True, kw_only=True)
class StagedTensor:
    """This rank's shard of a new tensor, in the dtype of the weights."""

    checksum: int  # On rank 0, that of the global tensor.
    values: Tensor  # The flat tensor on the host, or all cells of the KV pool in its dtype.
    cells: Tensor | None  # The indices of its cells, if it lies in the KV pool.
    staging_id: int  # The worker ranks hold their shards under the same id.

    def write(self, target: Tensor) -> None:
        """Fills `target` with as many of the first elements as it holds."""
        flat = target.view(-1)
        if self.cells is None:
            flat.copy_(self.values[: len(flat)], non_blocking=flat.is_cuda)
            return
        cell_size = self.values.shape[1]
        num_full_cells, remainder = divmod(len(flat), cell_size)
        if num_full_cells:
            rows = flat[: num_full_cells * cell_size].view(num_full_cells, cell_size)
            torch.index_select(self.values, 0, self.cells[:num_full_cells], out=rows)
        if remainder:
            last_cell = self.cells[num_full_cells : num_full_cells + 1]
            flat[-remainder:] = self.values[last_cell, :remainder][0]


class _KernelCopy(NamedTuple):
    """A tensor for the staging kernel, with the cells that it is to fill."""

    tensor: Tensor
    cells: Tensor


class Staging:
    """The tensors of one update call, on one rank."""

    def __init__(
        self,
        weights: WeightTable,
        kv_pool: Tensor,
        *,
        staging_id: int = 0,
        kernel: StagingKernel | None = None,
        on_put: Callable[[str, Tensor], None] | None = None,
    ) -> None:
        """With several ranks, `on_put` gets each global tensor once it has been checked."""
        self.id = staging_id
        self.tensors: dict[str, StagedTensor] = {}
        self.pages: list[int] = []
        self._weights = weights
        self._kv_pool = kv_pool
        self._kernel = kernel
        self._on_put = on_put
        self._cell_size = math.prod(kv_pool.shape[3:])
        self._cells_per_page = math.prod(kv_pool.shape[:2])
        self._free_cells = torch.empty(0, dtype=torch.int64)
        self._raw_cells: list[Tensor] = []  # Those that were taken for codes and scales.

    def pages_for(self, checkpoint_names: Sequence[str]) -> int:
        """The KV pages that would hold these tensors, as far as they can lie in the pool."""
        weights = self._weights
        names = [name for each in checkpoint_names for name in weights.table_names(each)]
        scales = {weights.scales_names[name] for name in names if name in weights.scales_names}
        names += scales.difference(names)
        num_cells = 0
        for name in names:
            target = weights.tensors.get(self.untied_name(name))
            if target is not None and self._fits_pool(name, target.dtype):
                num_cells += cdiv(target.numel(), self._cell_size_for(name))
        return cdiv(num_cells, self._cells_per_page) if self._cells_per_page else 0

    def borrow(self, pages: list[int]) -> None:
        """Takes KV pages to fill. What does not fit into them goes to host memory."""
        self.pages = pages
        cells_of_page_0 = torch.arange(self._cells_per_page)[:, None] * self._kv_pool.shape[2]
        cells = cells_of_page_0 + torch.tensor(pages, dtype=torch.int64)
        self._free_cells = cells.flatten().to(self._kv_pool.device)

    def give_up_pages(self) -> list[int]:
        """Returns the borrowed pages, to the first caller only, who must then wait for the device.

        Raw bytes are zeroed: as KV they may be NaN, which masks do not hide.
        """
        pages, self.pages = self.pages, []
        if pages and self._raw_cells:
            self._pool_as(torch.int64).index_fill_(0, torch.cat(self._raw_cells), 0)
        return pages

    def untied_name(self, name: str) -> str:
        """The name under which the table has a tensor. Trainers send a tied head under both."""
        return self._weights.tied_names.get(name, name)

    def put(self, checkpoint_name: str, tensor: Tensor) -> None:
        """Checks and stages a global tensor, as a checkpoint would name it and lay it out."""
        self.put_all([(checkpoint_name, tensor)])

    def put_all(self, tensors: list[tuple[str, Tensor]]) -> None:
        """Stages several tensors. Those that need only a copy within the GPU share one launch."""
        require_updatable(self._weights)
        copies: dict[str, _KernelCopy] = {}
        to_quantize: dict[str, Tensor] = {}
        for checkpoint_name, checkpoint_tensor in tensors:
            for name, tensor in self._weights.table_tensors(checkpoint_name, checkpoint_tensor):
                dtype = self._check(name, tensor)
                if name in self.tensors or name in copies or name in to_quantize:
                    raise RefusedError(f"{name} is sent twice")
                if name in self._weights.scales_names:
                    to_quantize[name] = tensor
                else:
                    self._put_or_queue(name, tensor, dtype, copies)
        self._run_kernel(copies, self._kv_pool.dtype)
        for batch in quantize_in_batches(self._weights, to_quantize):
            self._put_quantized(batch)

    def put_stored(self, name: str, tensor: Tensor) -> None:
        """Stages a tensor of a stored version. Unlike a trainer's, it may be codes or scales."""
        if name not in self._weights.quantized_names:
            self.put(name, tensor)
            return
        target = self._weights.global_tensors[name]
        if (tensor.shape, tensor.dtype) != (target.shape, target.dtype):
            raise RefusedError(f"{name} has another shape or type than the model's")
        self._put_quantized({name: tensor})

    def put_shard(self, name: str, shard: Tensor) -> None:
        """Stages a worker rank's shard. Rank 0 checks the names and shapes."""
        self.tensors[name] = self._store(name, shard, self._weights.tensors[name].dtype)

    def _check(self, name: str, tensor: Tensor) -> torch.dtype:
        """Refuses a tensor that does not fit the model. Returns the dtype that it is to have."""
        target = self._weights.global_tensors.get(self.untied_name(name))
        if target is None:
            raise RefusedError(f"the model has no tensor named {name[:200]!r}")
        if name in self._weights.quantized_names and name not in self._weights.scales_names:
            raise RefusedError(f"the server computes {name}: send only the unquantized weight")
        if tensor.shape != target.shape:
            shapes = f"{list(tensor.shape)}, but the model's is {list(target.shape)}"
            raise RefusedError(f"{name} has shape {shapes}")
        if tensor.dtype not in _FLOAT_DTYPES:
            raise RefusedError(f"{name} is of type {tensor.dtype}: send 16- or 32-bit floats")
        return target.dtype

    def _put_quantized(self, tensors: dict[str, Tensor]) -> None:
        copies: dict[str, _KernelCopy] = {}
        for name, tensor in tensors.items():
            self._put_or_queue(name, tensor, tensor.dtype, copies)
        self._run_kernel(copies, torch.int16)  # As integers, all bytes are finite.

    def _put_or_queue(
        self, name: str, tensor: Tensor, dtype: torch.dtype, copies: dict[str, _KernelCopy]
    ) -> None:
        """Adds a global tensor to `copies` if the kernel can stage it, and else stages it now."""
        cells = self._take_cells(name, tensor, dtype) if self._fits_kernel(tensor, dtype) else None
        if cells is None:
            self._put_global(name, tensor, dtype)
        else:
            copies[name] = _KernelCopy(tensor, cells)

    def _fits_kernel(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        """Whether the kernel can take a tensor. It neither shards, converts nor uploads."""
        return (
            self._kernel is not None
            and self._weights.global_tensors is self._weights.tensors
            and tensor.is_contiguous()
            and tensor.device == self._kv_pool.device
            and tensor.dtype == dtype
            and tensor.nbytes % 2 == 0
        )

    def _run_kernel(self, copies: dict[str, _KernelCopy], dtype: torch.dtype) -> None:
        """Stages the queued tensors, whose bytes the kernel reads as the 16-bit `dtype`."""
        if not copies:
            return
        assert self._kernel
        pool = self._pool_as(dtype)
        tensors = [copy.tensor for copy in copies.values()]
        if dtype != self._kv_pool.dtype:
            tensors = [tensor.view(-1).view(dtype) for tensor in tensors]
        all_cells = torch.cat([copy.cells for copy in copies.values()])
        checksums = self._kernel(tensors, pool, all_cells)
        for (name, copy), checksum in zip(copies.items(), checksums, strict=True):
            if checksum is None:
                raise not_finite_error(name, dtype)
            values = pool if copy.tensor.dtype == dtype else pool.view(copy.tensor.dtype)
            self.tensors[name] = StagedTensor(
                checksum=checksum, values=values, cells=copy.cells, staging_id=self.id
            )

    def _put_global(self, name: str, tensor: Tensor, dtype: torch.dtype) -> None:
        shard = self._weights.local_shard(self.untied_name(name), tensor)
        staged = self._store(name, tensor[:0] if shard is None else shard, dtype)
        if (
            shard is not tensor
        ):  # The checksum, and the check for NaN, must cover all ranks' shards.
            chunks = self._finite_chunks(name, tensor, dtype)
            total = sum(chunk_checksum(chunk, start) for start, chunk in chunks)
            staged = replace(staged, checksum=total % CHECKSUM_MODULUS)
        self.tensors[name] = staged
        if self._on_put:
            self._on_put(self.untied_name(name), tensor)

    def _fits_pool(self, name: str, dtype: torch.dtype) -> bool:
        return dtype == self._kv_pool.dtype or name in self._weights.quantized_names

    def _cell_size_for(self, name: str) -> int:
        """The number of a tensor's elements that a cell holds."""
        if name not in self._weights.quantized_names:
            return self._cell_size
        cell_bytes = self._cell_size * self._kv_pool.itemsize
        return cell_bytes // self._weights.global_tensors[name].itemsize

    def _pool_as(self, dtype: torch.dtype) -> Tensor:
        """The KV pool with a row for each cell, and its bytes read as `dtype`."""
        return self._kv_pool.view(-1, self._cell_size).view(dtype)

    def _take_cells(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
        """Takes free cells for a tensor, if there are enough and it can lie in the pool."""
        num_cells = cdiv(tensor.numel(), self._cell_size_for(name))
        if not self._fits_pool(name, dtype) or not 0 < num_cells <= len(self._free_cells):
            return None
        cells = self._free_cells[:num_cells]
        self._free_cells = self._free_cells[num_cells:]
        if name in self._weights.quantized_names:
            self._raw_cells.append(cells)
        return cells

    def _store(self, name: str, tensor: Tensor, dtype: torch.dtype) -> StagedTensor:
        """Copies a tensor into cells or into host memory, a chunk at a time."""
        cells = self._take_cells(name, tensor, dtype)
        cell_size = self._cell_size_for(name)
        if cells is None:
            values = torch.empty(tensor.numel(), dtype=dtype, pin_memory=self._kv_pool.is_cuda)
        else:
            values = self._pool_as(dtype)
        total = 0
        for start, chunk in self._finite_chunks(name, tensor, dtype):
            total += chunk_checksum(chunk, start)
            if cells is None:
                values[start : start + len(chunk)].copy_(chunk)
                continue
            if padding := -len(chunk) % cell_size:
                chunk = torch.cat([chunk, chunk.new_zeros(padding)])
            rows = chunk.view(-1, cell_size)
            first_cell = start // cell_size
            values.index_copy_(0, cells[first_cell : first_cell + len(rows)], rows)
        Fence(self._kv_pool.device).wait()  # Its sender may now reuse `tensor`.
        return StagedTensor(
            checksum=total % CHECKSUM_MODULUS, values=values, cells=cells, staging_id=self.id
        )

    def _finite_chunks(
        self, name: str, tensor: Tensor, dtype: torch.dtype
    ) -> Iterator[tuple[int, Tensor]]:
        """Yields chunks of whole cells on the device, each after its first element's index."""
        flat = tensor.contiguous().view(-1)
        cell_size = self._cell_size_for(name)
        chunk_size = max(CHUNK_ELEMENTS // cell_size, 1) * cell_size
        for start in range(0, len(flat), chunk_size):
            chunk = flat[start : start + chunk_size].to(self._kv_pool.device).to(dtype)
            # Before it is stored: masks do not hide a NaN in KV.
            if dtype.is_floating_point and not chunk.isfinite().all():
                raise not_finite_error(name, dtype)
            yield start, chunk


def combine(stagings: Sequence[Staging]) -> dict[str, StagedTensor]:
    """All tensors of several calls, by their names in the table. A later call's tensor wins.

    Tied tensors that differ are refused.
    """
    tensors = {name: staged for staging in stagings for name, staged in staging.tensors.items()}
    for name in list(tensors):
        untied_name = stagings[0].untied_name(name)
        if untied_name != name:
            tied = tensors.pop(name)
            if tensors.setdefault(untied_name, tied).checksum != tied.checksum:
                raise RefusedError(f"{name} differs from {untied_name}, but they are tied")
    return tensors


def value_after_commit(live: Tensor, staged: StagedTensor | None) -> Tensor:
    """A copy on the host of a rank's tensor, or of the one that is staged to replace it."""
    value = live
    if staged:
        value = torch.empty_like(live)
        staged.write(value)
    return value.to("cpu", copy=True)
