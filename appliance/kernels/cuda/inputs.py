import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.interface import Batch, Slots
from appliance.protocol.plan import PAGE_SIZE


def prepare_inputs(layout: Tensor, rows: int, slots: Slots, batch: Batch) -> None:
    # One warp, so that no thread reads `computed` after another has advanced it.
    _prepare[(rows,)](
        layout, rows, slots.tokens, slots.pages, slots.computed,
        batch.slots, batch.ends, batch.last, batch.ids, batch.positions, batch.locations,
        slots.tokens.stride(0), slots.pages.stride(0), PAGE=PAGE_SIZE, BLOCK=256, num_warps=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "token_stride", "page_stride"])
def _prepare(
    layout, rows, tokens, pages, computed, slots, ends, last, ids, positions, locations,
    token_stride, page_stride, PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    slot = tl.load(layout + row)
    first = tl.load(layout + rows + row)
    count = tl.load(layout + rows + row + 1) - first
    real = slot >= 0
    slot = tl.maximum(slot, 0)
    start = tl.load(computed + slot, mask=real, other=0)
    for block in range(0, count, BLOCK):
        index = block + tl.arange(0, BLOCK)
        inside = index < count
        position = tl.where(real, start + index, 0)
        token = tl.load(tokens + slot * token_stride + position, mask=inside & real, other=0)
        page = tl.load(pages + slot * page_stride + position // PAGE, mask=inside & real, other=0)
        tl.store(ids + first + index, token, mask=inside)
        tl.store(positions + first + index, position, mask=inside)
        tl.store(locations + first + index, page * PAGE + position % PAGE, mask=inside)
    tl.store(computed + slot, start + count, mask=real)
    tl.store(slots + row, slot)
    tl.store(ends + row, tl.where(real, start + count, 0))
    tl.store(last + row, first + count - 1)
