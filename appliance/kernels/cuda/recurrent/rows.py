"""How the recurrent kernels find a step's rows, on the device.

A kernel's programs loop over the rows or tiles, so that its grid need not know their number.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.recurrent import Tile
from appliance.protocol.plan import PAGE_SIZE

PAGE = tl.constexpr(PAGE_SIZE)
_TILE_FIELDS = tl.constexpr(len(Tile._fields))


class Rows(NamedTuple):
    """A `StateBatch` and its plan, as one argument of a Triton kernel."""

    slots: Tensor
    ends: Tensor
    positions: Tensor
    locations: Tensor
    pages: Tensor
    num_pending: Tensor
    # The numbers of decode rows, of prefill rows and of tiles. With None, each program of the
    # grid's first axis has one decode row.
    counts: Tensor | None
    first_tiles: Tensor  # Of each prefill row, and then the number of tiles.
    tiles: Tensor  # [tiles, the fields of `Tile`]
    stride_pages: int
    first_slot_state: int
    MAX_DRAFTS: tl.constexpr
    BLOCK_RUN: tl.constexpr  # Holds a decode and its drafts.


@triton.jit
def num_decode_rows(rows):
    return tl.num_programs(0) if rows.counts is None else tl.load(rows.counts)


@triton.jit
def run_length(rows, row, num_rows):
    """Returns the rows of a decode and its drafts. Padding and a draft's own row have 0."""
    length = (tl.load(rows.ends + row) > 0).to(tl.int32)
    if rows.MAX_DRAFTS:
        slot = tl.load(rows.slots + row)
        offs = row + tl.arange(0, rows.BLOCK_RUN)
        is_real = tl.load(rows.ends + offs, mask=offs < num_rows, other=0) > 0
        is_same = tl.load(rows.slots + offs, mask=is_real, other=-1) == slot
        is_draft = tl.load(rows.slots + row - 1, mask=row > 0, other=-1) == slot
        length = tl.where(is_draft, 0, tl.sum(is_same.to(tl.int32)))
    return length


@triton.jit
def load_tile(rows, tile):
    """Returns the fields of a `Tile`, all but the last."""
    ptr = rows.tiles + tile * _TILE_FIELDS
    return tl.load(ptr), tl.load(ptr + 1), tl.load(ptr + 2), tl.load(ptr + 3), tl.load(ptr + 4)


@triton.jit
def num_until_cut(rows, tile):
    return tl.load(rows.tiles + (tile + 1) * _TILE_FIELDS - 1)


@triton.jit
def own_state(rows, row):
    """Returns the index of the state that a row advances."""
    return (rows.first_slot_state + tl.load(rows.slots + row)).to(tl.int64)


@triton.jit
def snapshot_after(rows, row, position):
    """Returns the page that takes the state after a token, or the null page."""
    table = rows.pages + tl.load(rows.slots + row).to(tl.int64) * rows.stride_pages
    ends_page = position % PAGE == PAGE - 1
    return tl.load(table + position // PAGE, mask=ends_page, other=0).to(tl.int64)
