"""Stages a weight update in the KV pool: one launch copies, checks and checksums many tensors.

Beside a busy engine each launch waits behind the engine's, so an update's cost is its launches.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.interface import CHECKSUM_FACTOR
from appliance.protocol.plan import cdiv


def stage_weights(tensors: list[Tensor], pool: Tensor, cells: Tensor) -> list[int | None]:
    """Copies tensors into `pool`, and returns each one's checksum, or None if it is not all finite.

    The tensors are contiguous and of the pool's 16-bit dtype. `cells` lists rows of `pool`, and
    each tensor in turn takes as many of them as it needs. The call waits for the device.
    """
    cell_size = pool.shape[1]
    addresses = [tensor.data_ptr() for tensor in tensors]
    sizes = [tensor.numel() for tensor in tensors]
    num_cells = np.array([cdiv(size, cell_size) for size in sizes])
    first_cells = num_cells.cumsum() - num_cells
    tensor_table = np.stack([np.array(addresses), np.array(sizes), first_cells], axis=1)
    cell_tensors = np.repeat(np.arange(len(tensors), dtype=np.int32), num_cells)
    results = pool.new_zeros(len(tensors), 2, dtype=torch.int64)
    _stage_weights_kernel[(len(cells),)](
        torch.from_numpy(tensor_table).to(pool.device),
        torch.from_numpy(cell_tensors).to(pool.device),
        cells,
        pool,
        results,
        CHECKSUM_FACTOR,
        CELL_SIZE=cell_size,
        BLOCK_WORDS=1024,
    )
    return [
        None if num_non_finite else checksum % 2**64
        for checksum, num_non_finite in results.tolist()
    ]


@triton.jit
def _stage_weights_kernel(
    tensor_table_ptr,
    cell_tensors_ptr,
    cells_ptr,
    pool_ptr,
    results_ptr,
    checksum_factor,
    CELL_SIZE: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
):
    """Copies one cell's part of a tensor, and adds to its checksum and count of non-finite values.

    The checksum is that of `weight_sync/checksum.py`, over 64-bit words of four elements.

    Grid: (cells,)

    tensor_table: [tensors, 3]: address, number of elements, and first index in `cells`.
    cell_tensors: [cells]: the tensor that each cell takes a part of.
    cells:        [cells]: rows of `pool`.
    pool:         [rows, CELL_SIZE]
    results:      [tensors, 2], zeroed: checksum, and number of values that are not finite.
    """
    tensor = tl.load(cell_tensors_ptr + tl.program_id(0))
    offs_in_word = tl.arange(0, 4)
    address = tl.load(tensor_table_ptr + 3 * tensor)
    source_ptr = address.to(tl.pointer_type(pool_ptr.dtype.element_ty))
    first_element = (tl.program_id(0) - tl.load(tensor_table_ptr + 3 * tensor + 2)) * CELL_SIZE
    num_left = tl.load(tensor_table_ptr + 3 * tensor + 1) - first_element
    num_elements = tl.minimum(num_left, CELL_SIZE)
    cell_ptr = pool_ptr + tl.load(cells_ptr + tl.program_id(0)) * CELL_SIZE
    checksums = tl.zeros([BLOCK_WORDS], tl.int64)
    non_finite = tl.zeros([BLOCK_WORDS, 4], tl.int32)
    for start in range(0, CELL_SIZE, 4 * BLOCK_WORDS):
        word_starts = start + 4 * tl.arange(0, BLOCK_WORDS)
        offs = word_starts[:, None] + offs_in_word
        values = tl.load(source_ptr + first_element + offs, mask=offs < num_elements, other=0)
        is_finite = tl.abs(values.to(tl.float32)) < float("inf")
        non_finite += tl.where(is_finite, 0, 1)
        # No NaN may get into the KV pool.
        tl.store(cell_ptr + offs, tl.where(is_finite, values, 0), mask=offs < CELL_SIZE)
        bits = values.to(tl.uint16, bitcast=True).to(tl.int64) << (16 * offs_in_word)
        word_indices = (first_element + word_starts) // 4
        hashes = word_indices * checksum_factor + tl.sum(bits, axis=1)
        for _ in tl.static_range(2):
            hashes = (hashes ^ (hashes >> 32)) * checksum_factor
        checksums += tl.where(word_starts < num_elements, hashes, 0)
    tl.atomic_add(results_ptr + 2 * tensor, tl.sum(checksums), sem="relaxed")
    tl.atomic_add(results_ptr + 2 * tensor + 1, tl.sum(non_finite).to(tl.int64), sem="relaxed")
