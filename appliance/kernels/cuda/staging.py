"""Copies new weights into cells of the KV pool, checks them and sums them, in one launch.

Beside a busy engine each launch waits its turn, so their number is what an update costs.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.interface import CHECKSUM_FACTOR


def stage_weights(tensors: list[Tensor], pool: Tensor, cells: Tensor) -> list[int | None]:
    """Each one's checksum, or None if it is not all finite. It waits for the device.

    They are contiguous and of the pool's 16-bit type, and take whole `cells` in turn.
    """
    width, sizes = pool.shape[1], np.array([tensor.numel() for tensor in tensors])
    counts = -(-sizes // width)
    table = np.stack([[t.data_ptr() for t in tensors], sizes, counts.cumsum() - counts], 1)
    owners = np.repeat(np.arange(len(tensors), dtype=np.int32), counts)
    results = pool.new_zeros(len(tensors), 2, dtype=torch.int64)
    given = (torch.from_numpy(part).to(pool.device) for part in (table, owners))
    _stash[(len(cells),)](*given, cells, pool, results, CHECKSUM_FACTOR, width, 1024)
    return [None if faults else total % 2**64 for total, faults in results.tolist()]


@triton.jit
def _stash(table, owners, cells, pool, results, factor, WIDTH: tl.constexpr, WORDS: tl.constexpr):
    owner, quarter = tl.load(owners + tl.program_id(0)), tl.arange(0, 4)
    source = tl.load(table + 3 * owner).to(tl.pointer_type(pool.dtype.element_ty))
    first = (tl.program_id(0) - tl.load(table + 3 * owner + 2)) * WIDTH
    size = tl.minimum(tl.load(table + 3 * owner + 1) - first, WIDTH)
    target = pool + tl.load(cells + tl.program_id(0)) * WIDTH
    sums, faults = tl.zeros([WORDS], tl.int64), tl.zeros([WORDS, 4], tl.int32)
    for start in range(0, WIDTH, 4 * WORDS):
        word = start + 4 * tl.arange(0, WORDS)
        at = word[:, None] + quarter
        value = tl.load(source + first + at, mask=at < size, other=0)
        is_finite = tl.abs(value.to(tl.float32)) < float("inf")
        faults += tl.where(is_finite, 0, 1)
        tl.store(target + at, tl.where(is_finite, value, 0), mask=at < WIDTH)  # No NaN gets in.
        bits = value.to(tl.uint16, bitcast=True).to(tl.int64) << (16 * quarter)
        mixed = (first + word) // 4 * factor + tl.sum(bits, axis=1)
        for _ in tl.static_range(2):
            mixed = (mixed ^ (mixed >> 32)) * factor
        sums += tl.where(word < size, mixed, 0)
    tl.atomic_add(results + 2 * owner, tl.sum(sums), sem="relaxed")
    tl.atomic_add(results + 2 * owner + 1, tl.sum(faults).to(tl.int64), sem="relaxed")
